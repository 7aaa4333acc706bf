"""The tokenizers. Settings, commands, assets and exports all loop over this tuple."""

from importlib.metadata import entry_points

from mtk_assets.errors import InputError
from mtk_assets.models.cosmos.spec import COSMOS
from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.models.qwen3.spec import QWEN3
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.pipeline.spec import TokenizerSpec

BENCHMARKED = (COSMOS, WHISPERVQ, MIMI)  # Qwen3-TTS encodes on Mimi's layers
TOKENIZERS: tuple[TokenizerSpec, ...] = (
    *BENCHMARKED,
    QWEN3,
    # Those of other installed packages. Unlike a call to register them, this reaches workers and the daemon too.
    *(entry.load() for entry in sorted(entry_points(group="mtk.tokenizers"), key=lambda entry: entry.name)),
)
for _names in ([spec.name for spec in TOKENIZERS], [spec.section for spec in TOKENIZERS]):
    if _twice := sorted({name for name in _names if _names.count(name) > 1}):
        raise InputError("the entry points in mtk.tokenizers", f"two tokenizers are called {_twice[0]}. Remove one.")


def spec_named(name: str, subject: object = "tokenizer") -> TokenizerSpec:
    """`subject` is what gave the name, such as a table."""
    for spec in TOKENIZERS:
        if spec.name == name:
            return spec
    raise InputError(subject, f"{name} is not one of the tokenizers: {', '.join(spec.name for spec in TOKENIZERS)}.")
