"""Settings for trying mtk on a folder of the user's."""

import json
import os
from pathlib import Path

from mtk_assets.digests import digest_of
from mtk_assets.errors import InputError
from mtk_assets.media.sources import list_sources
from mtk_assets.settings import STAND_IN


def write_settings(media: Path, stand_ins: bool) -> Path:
    """Write an mtk.toml for the folder, beside tables of its own, and with a group for each kind that it holds."""
    media = Path(os.path.abspath(media))
    found = {"video": list_sources(media, "video"), "speech": list_sources(media, "audio")}
    if not (groups := [group for group, sources in found.items() if sources]):
        raise InputError(media, "holds no video, audio or frames. Give a folder that does.")
    name = f"{media.name}-{digest_of(str(media))[:8]}{'-stand-in' if stand_ins else ''}"
    lines = ["# Written by each `mtk demo --media`. Copy it to make it your own.", "[storage]", 'root = "."']
    for group in groups:
        lines += ["", f"[{group}]", f"sources = {json.dumps(str(media), ensure_ascii=False)}"]
        lines += [f'checkpoint = "{STAND_IN}"'] if stand_ins else []
    path = Path("mtk-data", name, "mtk.toml").absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
