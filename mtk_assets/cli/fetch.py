"""mtk fetch"""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.checkpoints.find import Layout, find_checkpoint
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.config import PINS, Config, load_config
from mtk_assets.demo import toml_line
from mtk_assets.errors import InputError
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.segmenting.settings import NO_ASR

log = logging.getLogger(__name__)

GROUPS = [*(spec.section for spec in TOKENIZERS), "parity"]


def register(commands: Any) -> None:
    parser = commands.add_parser("fetch", help="download the weights, and print the settings that pin them")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*GROUPS, "segment"],
        help="fetch only for these sections of mtk.toml (default: those in use, or else all)",
    )
    parser.set_defaults(run=_fetch)


def checkpoints_in_use(config: Config) -> dict[str, tuple[Config, str]]:
    """Each checkpoint's settings and group, by the section that names it, such as "corpus.talks.speech"."""
    used = {}
    for name, corpus in config.corpora.items():
        for spec in corpus.tokenizers:
            own, top = (each.section_of(spec).model_dump(include={"checkpoint", *PINS}) for each in (corpus, config))
            if own == top:
                used[spec.section] = config, spec.section
            else:
                used[f"corpus.{name}.{spec.section}"] = corpus, spec.section
    return used | ({"parity": (config, "parity")} if config.parity.has_codec else {})


def _whispers_in_use(config: Config) -> dict[str, tuple[Config, str]]:
    used = {}
    for name, corpus in config.corpora.items():
        if corpus.segment.sources and corpus.segment.asr != NO_ASR:
            is_own = (corpus.segment.asr, corpus.segment.revision) != (config.segment.asr, config.segment.revision)
            used[f"corpus.{name}.segment" if is_own else "segment"] = corpus, "segment"
    return used


def finders(config: Config, hub: HubClient) -> dict[str, Callable[[], Checkpoint]]:
    return {
        **{spec.section: partial(spec.find_checkpoint, config.section_of(spec), hub) for spec in TOKENIZERS},
        "parity": partial(config.parity.find_checkpoint, hub),
    }


def _fetch(args: argparse.Namespace) -> None:
    config, failed = load_config(), []
    hub = config.hub.with_offline(False)  # hub.offline is for the nodes that share this mtk.toml
    in_use, groups = checkpoints_in_use(config) | _whispers_in_use(config), args.only or [*GROUPS, "segment"]
    wanted = {section: used for section, used in in_use.items() if used[1] in groups}
    on = {group for _, group in wanted.values()}
    if args.only or not on:
        wanted |= {group: (config, group) for group in groups if group not in on}
    for section, (settings, group) in wanted.items():
        try:
            print(f"[{section}]", *_pins(settings, group, hub), "", sep="\n", flush=True)
        except InputError as error:
            log.warning("%s", error)
            failed.append(section)
    if failed:
        raise InputError(", ".join(failed), "not fetched, for the reasons above.")


def _pins(config: Config, group: str, hub: HubClient) -> list[str]:
    if group == "segment":
        commit = None if config.segment.asr == NO_ASR else config.segment.find_asr(hub).commit
        return [toml_line(key, value) for key, value in [("asr", config.segment.asr), ("revision", commit)] if value]
    found = finders(config, hub)[group]()
    if found.stand_in:
        return ["# stand-in weights, which each machine builds for itself: there is nothing to pin"]
    pins = {"checkpoint": getattr(config, group).checkpoint, "revision": found.commit, "digest": found.digest}
    for spec in TOKENIZERS:
        if spec.section == group and spec.decoder:
            pins["decoder_digest"] = _decoder_digest(config.section_of(spec), spec.decoder.layout, found, hub)
    return [toml_line(key, value) for key, value in pins.items() if value]


def _decoder_digest(video: Any, layout: Layout, encoder: Checkpoint, hub: HubClient) -> str | None:
    try:
        return find_checkpoint(video.checkpoint, encoder.commit, layout, hub, video.decoder_digest).digest
    except InputError as error:
        if video.decoder_digest or error.transient:
            raise
        log.warning("Encoding will work, and decoding will not. %s", error)
        return None
