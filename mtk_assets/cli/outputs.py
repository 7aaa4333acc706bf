"""The one file that a command writes on request. A slip in its name must not cost a user a recording."""

from pathlib import Path

from mtk_assets.errors import InputError
from mtk_assets.sources.names import IMAGES, MEDIA


def check_output(output: str | Path | None, *inputs: str | Path) -> None:
    """Call before the work. An older file may be replaced, but not an input, nor media that mtk did not make."""
    if not output or not (path := Path(output)).is_file() or not path.stat().st_size:
        return
    from mtk_assets.media.writing import is_made_by_mtk  # imports PyAV

    if any(Path(each).exists() and path.samefile(each) for each in inputs):
        raise InputError(output, "is an input of this command, and would be lost. Choose another name.")
    if path.suffix.lower() in MEDIA | IMAGES and not is_made_by_mtk(path):
        raise InputError(output, "is a media file that mtk did not make. Remove it, or choose another name.")


def save_text(output: str | Path, text: str) -> None:
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    Path(output).write_text(text)
