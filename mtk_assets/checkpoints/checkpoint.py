"""A checkpoint on this machine, known by the digest of the files in use."""

from dataclasses import dataclass
from pathlib import Path

from mtk_assets.core.digests import digest_of, file_digest
from mtk_assets.core.files import File, file_at
from mtk_assets.errors import InputError, MtkError, brief

# A folder that holds this file is a stand-in, however it was named. Its text says what the weights are.
STAND_IN_NOTE = "STAND-IN.txt"


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # the folder, or the hub repo and commit
    folder: Path
    stamps: dict[str, File]  # by file name
    digest: str
    stand_in: bool
    commit: str | None = None  # if it came from the hub

    @classmethod
    def of(cls, origin: str, files: list[Path], commit: str | None = None) -> "Checkpoint":
        folder = files[0].parent
        try:
            stamps = {file.name: file_at(str(file)) for file in files}
            digest = digest_of({file.name: file_digest(file) for file in files})
        except OSError as error:
            raise InputError(error.filename or folder, f"cannot be read: {brief(error)}.") from None
        return cls(origin, folder, stamps, digest, (folder / STAND_IN_NOTE).exists(), commit)

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self.stamps]

    @property
    def label(self) -> str:
        """How to name these weights beside their output."""
        return f"stand-in ({self.origin})" if self.stand_in else self.origin

    def require_unchanged(self) -> None:
        """Call after loading, so that ids are never filed under the digest of other weights."""
        for file in self.files:
            if not file.exists() or file_at(str(file)) != self.stamps[file.name]:
                raise MtkError(f"{file}: changed while it was in use. Run again once it is in place.")
