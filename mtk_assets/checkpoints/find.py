"""From a checkpoint's name to its files: a local path, a hub repo or a stand-in."""

import logging
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mtk_assets.checkpoints.checkpoint import STAND_IN_NOTE, Checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.digests import user_cache
from mtk_assets.core.settings import STAND_IN
from mtk_assets.errors import InputError, Unreachable, brief

log = logging.getLogger(__name__)


class NotDownloaded(InputError):
    """The hub refused a checkpoint, or is switched off and has none in its cache."""


@dataclass(frozen=True)
class Layout:
    """The files of one kind of checkpoint."""

    files: tuple[str, ...]  # patterns, each of which must match
    stand_in: str  # the stand-in's folder in the user's cache; a new name builds it anew
    build_stand_in: Callable[[Path, HubClient], str]  # fills a folder, and says what the weights are
    subfolder: str = ""  # where a larger model keeps them
    # Given the checkpoint's name and its folder, refuses another model before the weights are downloaded or hashed.
    check_config: Callable[[str, Path], None] | None = None


def find_checkpoint(
    name: str, revision: str | None, layout: Layout, hub: HubClient, digest: str | None = None
) -> Checkpoint:
    """Nothing is loaded here, so files whose digest does not begin with `digest` are refused before their code runs."""
    commit = None
    if name == STAND_IN:
        folder = _stand_in(layout, hub)
        origin = str(folder)
    elif local := local_folder(name, layout):
        folder, origin = local, str(local)
        if layout.check_config:
            layout.check_config(origin, folder)
    elif is_repo(name):
        folder = _download(name, revision, layout, hub)
        origin, commit = f"{name}@{folder.name}", folder.name
    else:
        raise InputError(name, f"no such checkpoint. {_how_to_supply(layout)}")

    matches = files_in(folder, layout)
    if missing := [pattern for pattern, files in matches.items() if not files]:
        kind = NotDownloaded if commit else InputError  # offline, a repo's folder may hold only its other files
        raise kind(origin, f"holds no {' or '.join(missing)}. {_how_to_supply(layout)}")
    checkpoint = Checkpoint.of(
        name if commit else origin, [file for files in matches.values() for file in files], commit
    )
    if digest and not checkpoint.digest.startswith(digest):
        raise InputError(
            origin,
            f"the digest of {', '.join(checkpoint.stamps)} is {checkpoint.digest}, not the pinned {digest}, so nothing "
            "was loaded. Restore the pinned files or revision, or change the pin if you trust these.",
        )
    if checkpoint.stand_in:
        note = (checkpoint.folder / STAND_IN_NOTE).read_text(errors="replace")
        log.warning("Using stand-in weights: %s", note.strip())
    return checkpoint


def local_folder(name: str, layout: Layout) -> Path | None:
    """The name may also be that of one of the checkpoint's files."""
    if name == STAND_IN or not (path := Path(name).expanduser().absolute()).exists():
        return None
    return path.parent if path.is_file() and any(map(path.match, layout.files)) else path


def is_repo(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def files_in(folder: Path, layout: Layout) -> dict[str, list[Path]]:
    if (folder / layout.subfolder).is_dir():
        folder /= layout.subfolder
    return {pattern: sorted(folder.glob(pattern)) for pattern in layout.files}


def _download(repo: str, revision: str | None, layout: Layout, hub: HubClient) -> Path:
    try:
        if layout.subfolder:  # the files at the top of such a repo are those of the larger model
            folder = hub.download(repo, revision, [f"{layout.subfolder}/{pattern}" for pattern in layout.files])
            if (folder / layout.subfolder).is_dir():
                return folder
        check = partial(layout.check_config, repo) if layout.check_config else None
        return hub.download(repo, revision, list(layout.files), check)
    except OSError as error:
        cause = f"is no local folder, and the hub did not serve it ({brief(error)}). {_how_to_supply(layout)}"
        kind = Unreachable if isinstance(error, ConnectionError) else NotDownloaded
        raise kind(repo, cause) from None


def _stand_in(layout: Layout, hub: HubClient) -> Path:
    folder = user_cache() / "stand-ins" / layout.stand_in
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            (draft / STAND_IN_NOTE).write_text(layout.build_stand_in(draft, hub) + "\n")
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # else another process built it first
                    raise
    return folder


def _how_to_supply(layout: Layout) -> str:
    return (
        f"As the checkpoint, give a folder that holds {', '.join(layout.files)}, "
        f'or a hub repo, or "{STAND_IN}" to try mtk without the real weights.'
    )
