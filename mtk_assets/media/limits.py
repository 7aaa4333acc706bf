"""When a file is rejected: how much it may ask of the machine, and how much damage it may have."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

from mtk_assets.errors import InputError

OnDamage = Literal["reject", "conceal"]
CONCEALED = "damaged packets, concealed"
UNLIKE_FRAMES = "its first images look unrelated, and may be no clip"
# The note of mtk 0.2, which also took a change of rate in a bare AAC stream for a gap. Such rows are made again.
MAYBE_FALSE_GAPS = "gaps in the sound, filled with silence"
WAY_OUT = "To keep the rest of a damaged file, pass --on-damage conceal."
FEW, LARGEST_SHARE = 3, 0.1  # so many bad packets may be concealed, or this share of all
# Raise this when mtk learns to read a file that it used to reject, so that rejects are tried again.
RULES = 3


@dataclass(frozen=True)
class Limits:
    max_pixels: int = 40_000_000  # in a frame; 8K has 35 million
    max_seconds: float = 24 * 3600
    timeout_seconds: float = 120  # for which a decoder may give nothing
    on_damage: OnDamage = "reject"
    allow_unrelated_frames: bool = False  # whether a folder of images that look like separate photos is a clip

    @property
    def conceals(self) -> bool:
        return self.on_damage == "conceal"

    def check_frame(self, name: str, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise InputError(name, f"has {width}x{height} pixels, over the {self.max_pixels:,} that max_pixels allows.")

    def check_length(self, name: str, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise InputError(name, f"lasts over the {self.max_seconds:g} s that max_seconds allows.")


DEFAULT_LIMITS = Limits()


class Damage:
    """The bad packets of one stream."""

    def __init__(self, name: str, limits: Limits) -> None:
        self.name, self.conceals, self.count = name, limits.conceals, 0

    def add(self, kind: str, seconds: float, packets: int = 1) -> None:
        if not self.conceals:
            raise InputError(self.name, f"has damaged {kind} at {seconds:.2f} s. {WAY_OUT}")
        self.count += packets

    def require_few(self, packets: int) -> None:
        if self.count > max(FEW, LARGEST_SHARE * packets):
            cause = f"is too damaged to conceal: {self.count} of its {packets} packets, over {LARGEST_SHARE:.0%}."
            raise InputError(self.name, cause)

    @property
    def notes(self) -> tuple[str, ...]:
        return (CONCEALED,) if self.count else ()


def decoder_version(limits: Limits) -> str:
    """All that decides whether a file is rejected, other than the file."""
    libraries = [f"{name} {version(name)}" for name in ("av", "pillow", "soundfile")]
    own = [f"rules {RULES}", f"{limits.max_pixels} pixels", f"{limits.max_seconds:g} s", f"{limits.on_damage} damage"]
    return ", ".join([*own, *["unrelated frames"] * limits.allow_unrelated_frames, *libraries])
