"""A group of commands for each tokenizer."""

from typing import Any

from mtk_assets.cli import audio, cosmos, whispervq
from mtk_assets.cli.tokenize import add_tokenize
from mtk_assets.models.registry import TOKENIZERS

# These two take the flags, and print the lines, of the scripts that they replace.
OWN_ACTIONS = {"cosmos": cosmos.add_actions, "whispervq": whispervq.add_actions}


def register(commands: Any) -> None:
    for spec in TOKENIZERS:
        group = commands.add_parser(spec.name, help=f"{spec.title} tokens of {spec.modality}")
        actions = group.add_subparsers(metavar="ACTION", required=True)
        OWN_ACTIONS.get(spec.name, audio.add_actions if spec.modality == "audio" else add_tokenize)(actions, spec)
