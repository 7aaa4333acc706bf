"""Get the checkpoints for `mtk demo`, and write its settings for those that can be had."""

import logging
import os
from pathlib import Path

from mtk_assets.config import load_config
from mtk_assets.core.digests import digest_of
from mtk_assets.core.settings import STAND_IN
from mtk_assets.demo.settings import DEMO, demo_settings, save_settings
from mtk_assets.errors import InputError
from mtk_assets.models.mimi.spec import MIMI, MimiSettings
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.sources.listing import list_sources

log = logging.getLogger(__name__)


def for_samples(stand_ins: bool = False) -> Path:
    """Mimi is the one tokenizer whose published weights are small, and open to all."""
    if stand_ins:
        return save_settings(DEMO)
    published = MimiSettings()
    log.info("Getting %s (385 MB, unless it is in the cache).", published.checkpoint)
    try:
        MIMI.find_checkpoint(published, load_config(DEMO).hub)
    except InputError as error:
        log.warning("The demo uses a stand-in for Mimi, whose ids mean nothing. %s", error)
    return save_settings(demo_settings())


def for_own_media(media: Path, stand_ins: bool) -> tuple[Path, list[str]]:
    """An mtk.toml beside tables of its own, and the tokenizers that it leaves out because they have no checkpoint."""
    media = Path(os.path.abspath(media))
    found = {modality: bool(list_sources(media, modality)) for modality in {spec.modality for spec in TOKENIZERS}}
    if not (wanted := [spec for spec in TOKENIZERS if found[spec.modality]]):
        raise InputError(media, "holds no video, audio or frames. Give a folder that does.")
    section = {"sources": media, **({"checkpoint": STAND_IN} if stand_ins else {})}
    sections = {spec.section: section for spec in wanted}
    config, left_out = load_config(sections), []
    for spec in wanted:
        try:
            spec.find_checkpoint(config.section_of(spec), config.hub)
        except InputError as error:
            log.warning("%s is left out. %s", spec.title, error)
            left_out.append(spec.title)
            del sections[spec.section]
    if not sections:
        cause = (
            "no tokenizer has a checkpoint, for the reasons above. To try mtk without, pass --stand-ins (STAND_INS=1)."
        )
        raise InputError(media, cause)
    name = f"{media.name}-{digest_of(str(media))[:8]}{'-stand-in' if stand_ins else ''}"
    return save_settings({"storage": {"root": f"mtk-data/{name}"}, **sections}), left_out
