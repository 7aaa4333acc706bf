"""All that decides whether a file is rejected, other than the file."""

from importlib.metadata import version

from mtk_assets.media.limits import Limits

# Raise this when mtk learns to read a file that it used to reject, so that rejects are tried again.
RULES = 2


def decoder_version(limits: Limits) -> str:
    libraries = [f"{name} {version(name)}" for name in ("av", "pillow", "soundfile")]
    own = [f"rules {RULES}", f"{limits.max_pixels} pixels", f"{limits.max_seconds:g} s", f"{limits.on_damage} damage"]
    return ", ".join([*own, *libraries])
