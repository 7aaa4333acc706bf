"""A checkpoint on this machine, known by the digest of the files in use."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mtk_assets.core.digests import digest_of, file_digest
from mtk_assets.core.files import File, file_at
from mtk_assets.errors import InputError, MtkError, brief

# A folder that holds this file is a stand-in, however it was named. Its text says what the weights are.
STAND_IN_NOTE = "STAND-IN.txt"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # its local folder, or its hub repo
    folder: Path
    stamps: dict[str, File]  # by file name
    digest: str
    stand_in: bool
    commit: str | None = None  # if it came from the hub

    @classmethod
    def of(cls, name: str, files: list[Path], commit: str | None = None) -> "Checkpoint":
        folder = files[0].parent
        try:
            stamps = {file.name: file_at(str(file)) for file in files}
            digest = digest_of({file.name: file_digest(file) for file in files})
        except OSError as error:
            raise InputError(error.filename or folder, f"cannot be read: {brief(error)}.") from None
        return cls(name, folder, stamps, digest, (folder / STAND_IN_NOTE).exists(), commit)

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self.stamps]

    @property
    def origin(self) -> str:
        return f"{self.name}@{self.commit}" if self.commit else self.name

    @property
    def label(self) -> str:
        """How to name these weights beside their output."""
        return f"stand-in ({self.origin})" if self.stand_in else self.origin

    @property
    def settings(self) -> dict[str, str | None]:
        """The `checkpoint` and `revision` that find these weights again."""
        return {"checkpoint": self.name, "revision": self.commit}

    def require_unchanged(self) -> None:
        """Call after loading, so that ids are never filed under the digest of other weights."""
        for file in self.files:
            if not file.exists() or file_at(str(file)) != self.stamps[file.name]:
                raise MtkError(f"{file}: changed while it was in use. Run again once it is in place.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    except ValueError as error:
        raise InputError(path, f"is not valid JSON ({error}). Download it again.") from None
    raise InputError(path, "is not a JSON object. Download it again.")


def require_whole(checkpoint: Checkpoint) -> None:
    """Notice a file that is cut off, without loading its weights or running its code."""
    for file in checkpoint.files:
        try:
            match file.suffix:
                case ".safetensors":  # its header gives its length
                    safe_open(file, framework="numpy")
                case ".jit":  # a zip archive, whose index is at its end
                    zipfile.ZipFile(file).close()
                case ".json":
                    read_json(file)
        except (SafetensorError, zipfile.BadZipFile) as error:
            raise InputError(file, f"is cut off or damaged ({brief(error)}). Download it again.") from None
