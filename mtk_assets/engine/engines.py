"""Engine files: built once for each model, builder and range of batches, and never written over."""

import json
import logging
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mtk_assets.digests import digest_of, file_digest
from mtk_assets.engine.backend import UNKNOWN, Backend
from mtk_assets.errors import InputError, brief
from mtk_assets.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    path: Path
    digest: str
    max_batch: int
    precision: str
    supplied: bool  # by the user, so that mtk builds nothing in its place


def supplied_engine(path: Path, backend: Backend) -> Engine:
    try:
        digest = file_digest(path)
    except OSError as error:
        raise InputError(path, f"cannot be read: {brief(error)}.") from None
    return Engine(path, digest, backend.largest_batch(path), UNKNOWN, supplied=True)


class Engines:
    """A folder of engines for one back end. Beside each is a note of what mtk built, which shows a replaced file."""

    def __init__(self, backend: Backend, folder: Path, caches: Path) -> None:
        self.backend, self.folder, self.caches = backend, folder, caches
        model = backend.model
        self.recipe = {"model": model.digest, "size": [model.height, model.width], **backend.builder}
        self.prefix = f"{'stand-in' if model.stand_in else 'model'}-{digest_of(self.recipe)[:12]}"

    def widths(self) -> list[int]:
        """The largest batch of each dynamic engine built so far."""
        pattern = rf"{self.prefix}-b1-(\d+){re.escape(self.backend.suffix)}"
        return [int(found[1]) for name in Store(self.folder).names("") if (found := re.fullmatch(pattern, name))]

    def dynamic(self, largest: int) -> Engine:
        path = self.folder / f"{self.prefix}-b1-{largest}{self.backend.suffix}"
        return self._built(path, 1, largest) or supplied_engine(path, self.backend)

    def static(self, batch: int) -> Engine:
        path = self.folder / f"{self.prefix}-b{batch}{self.backend.suffix}"
        return self._built(path, batch, batch) or Engine(path, file_digest(path), batch, UNKNOWN, supplied=True)

    def _built(self, path: Path, smallest: int, largest: int) -> Engine | None:
        """None if the file there is not the one that mtk built."""
        store, note = Store(self.folder), f"{path.name}.json"
        if not path.exists():
            log.info("Building %s for batches of %d to %d.", path, smallest, largest)
            for folder in (self.folder, self.caches):
                folder.mkdir(parents=True, exist_ok=True)
            # trtexec creates its output first, so a file proves nothing until the build has ended well.
            with tempfile.TemporaryDirectory(dir=self.folder, prefix=".draft-") as scratch:
                draft = Path(scratch, path.name)
                self.backend.build(draft, smallest, largest, self.caches)
                record = {"format_version": 1, "digest": file_digest(draft), "recipe": self.recipe}
                store.write(note, json.dumps(record, indent=2).encode())
                draft.replace(path)
                (self.folder / note).touch()  # so that an engine newer than its note is one that was replaced
        digest = file_digest(path)
        if store.exists(note) and digest.encode() in store.read(note):
            return Engine(path, digest, largest, self.backend.precision, supplied=False)
        log.warning("%s is not the file that mtk built. It is used as it is; remove it to build afresh.", path)
        return None
