"""The demo's settings, which are in force where there is no mtk.toml."""

from pathlib import Path
from typing import Any

from mtk_assets.config import Config, config_file, load_config
from mtk_assets.settings import STAND_IN

SAMPLES = Path(__file__).parent / "samples"

DEMO: dict[str, dict[str, Any]] = {
    "storage": {"root": "mtk-data/demo"},
    "video": {"sources": SAMPLES / "video", "checkpoint": STAND_IN},
    "speech": {"sources": SAMPLES, "checkpoint": STAND_IN},
    "training": {"val_share": 0.2},
    "engine": {"model": STAND_IN, "video": SAMPLES / "video/bunny_640x360_25fps_audio.mp4", "backend": "cpu"},
    "parity": {"checkpoint": STAND_IN},
}


def config_or_demo() -> Config:
    return load_config(config_file() or DEMO)
