"""Which decoders are installed."""

from importlib.metadata import version

# Raise this when mtk learns to read a file that it used to reject, so that rejects are tried again.
RULES = 1


def decoder_version() -> str:
    return ", ".join([f"rules {RULES}", *(f"{name} {version(name)}" for name in ("av", "pillow", "soundfile"))])
