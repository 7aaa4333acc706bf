"""How much one source may ask of the machine, and how whole it must be."""

from dataclasses import dataclass
from typing import Literal

from mtk_assets.errors import InputError

OnDamage = Literal["reject", "conceal"]


@dataclass(frozen=True)
class Limits:
    max_pixels: int = 40_000_000  # in a frame; 8K has 35 million
    max_seconds: float = 24 * 3600
    timeout_seconds: float = 120  # for which a decoder may give nothing
    on_damage: OnDamage = "reject"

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
