"""Settings for trying mtk on a folder of the user's."""

import os
from pathlib import Path

from mtk_assets.core.digests import digest_of
from mtk_assets.core.settings import STAND_IN
from mtk_assets.demo.settings import save_settings
from mtk_assets.errors import InputError
from mtk_assets.sources.listing import list_sources


def write_settings(media: Path, stand_ins: bool) -> Path:
    """Write an mtk.toml for the folder, beside tables of its own, and with a group for each kind that it holds."""
    media = Path(os.path.abspath(media))
    found = {"video": list_sources(media, "video"), "speech": list_sources(media, "audio")}
    if not (groups := [group for group, sources in found.items() if sources]):
        raise InputError(media, "holds no video, audio or frames. Give a folder that does.")
    name = f"{media.name}-{digest_of(str(media))[:8]}{'-stand-in' if stand_ins else ''}"
    section = {"sources": media, **({"checkpoint": STAND_IN} if stand_ins else {})}
    return save_settings({"storage": {"root": f"mtk-data/{name}"}, **dict.fromkeys(groups, section)})
