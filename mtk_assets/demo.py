"""The demo's settings, which are in force where there is no mtk.toml."""

import json
import os
from pathlib import Path
from typing import Any

from mtk_assets.config import Config, config_file, load_config, variable_of
from mtk_assets.core.settings import STAND_IN
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.models.mimi.spec import MIMI, MimiSettings
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.samples import SAMPLES

DEMO: dict[str, dict[str, Any]] = {
    "storage": {"root": "mtk-data/demo"},
    "video": {"sources": SAMPLES / "video", "checkpoint": STAND_IN},
    "speech": {"sources": SAMPLES, "checkpoint": STAND_IN},
    "mimi": {"sources": SAMPLES, "checkpoint": STAND_IN},
    "training": {"val_share": 0.2},
    "engine": {"model": STAND_IN, "video": SAMPLES / "video/bunny_640x360_25fps_audio.mp4", "backend": "cpu"},
    "parity": {"checkpoint": STAND_IN},
}

# The settings that name the user's own media or folders, for which no stand-in is used unasked.
OWN_PLACES = [
    *(f"{spec.section}.sources" for spec in TOKENIZERS),
    *"storage.root training.out parity.captures engine.model engine.video engine.folder".split(),
]

MARKER = ".mtk-demo"


def own_places() -> list[str]:
    """The MTK_* variables that are set for any of OWN_PLACES."""
    return [name for name in map(variable_of, OWN_PLACES) if os.environ.get(name)]


def is_demo() -> bool:
    return not config_file() and not own_places()


def config_or_demo() -> Config:
    return load_config(demo_settings() if is_demo() else None)


def require_no_real_data(config: Config) -> None:
    """Keep `mtk demo` off a user's data. A variable may move its root only to an empty folder, which is then marked."""
    from mtk_assets.tables.table import Table

    def holds_real_ids(spec: TokenizerSpec) -> bool:
        made, settings = Table(config.storage.location(spec.tokens_asset)).newest(), config.section_of(spec)
        if not made or made.recipe.stand_in:
            return False
        return settings.checkpoint == STAND_IN or made.source_root != settings.sources

    root = Store(config.storage.root)
    for name in own_places():
        is_the_demos = name == variable_of("storage.root") and (root.exists(MARKER) or not root.names(""))
        if not is_the_demos or any(map(holds_real_ids, config.tokenizers)):  # a real run may have come since
            raise InputError(name, "points the demo at your own data, which it could replace with its own. Unset it.")
    if own_places():
        root.write(MARKER, b"`mtk demo` may replace what is in this folder.\n")


def demo_settings() -> dict[str, dict[str, Any]]:
    """DEMO, with the published Mimi if that has been downloaded, so that the UI shows what `mtk demo` ran."""
    try:
        MIMI.find_checkpoint(MimiSettings(), load_config(DEMO).hub.with_offline(True))
    except InputError:
        return DEMO
    return DEMO | {"mimi": {"sources": SAMPLES}}


def save_settings(sections: dict[str, dict[str, Any]]) -> Path:
    """Write a demo's settings beside its assets, so that MTK_CONFIG can show it in the UI from any project."""
    path = Path(sections["storage"]["root"], "mtk.toml").absolute()
    lines = ["# Written by each `mtk demo`. Copy it to make it your own."]
    for name, section in (sections | {"storage": {"root": "."}}).items():
        lines += ["", f"[{name}]", *(toml_line(key, value) for key, value in section.items())]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def toml_line(key: str, value: object) -> str:
    """TOML spells text, numbers, booleans and lists of them as JSON does."""
    return f"{key} = {json.dumps(value, ensure_ascii=False, default=str)}"
