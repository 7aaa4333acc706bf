"""What becomes of a file with bad packets."""

from mtk_assets.errors import InputError
from mtk_assets.media.limits import Limits

CONCEALED = "damaged packets, concealed"
WAY_OUT = "To keep the rest of a damaged file, pass --on-damage conceal."
FEW, LARGEST_SHARE = 3, 0.1  # so many bad packets may be concealed, or this share of all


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
