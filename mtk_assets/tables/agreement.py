"""How near one path's output is to the reference's, and how near it must be."""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from mtk_assets.core.wording import counted, percent


class Agreement(BaseModel, frozen=True):
    items: int = 0
    ids: int = 0
    equal: int = 0
    distance: float = 0.0  # of the unequal id that lies furthest from its boundary; a near-tie is near 0
    latent_error: float = 0.0

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(
            items=self.items + other.items,
            ids=self.ids + other.ids,
            equal=self.equal + other.equal,
            distance=np.maximum(self.distance, other.distance),  # Python's max would drop a NaN
            latent_error=np.maximum(self.latent_error, other.latent_error),
        )

    def __str__(self) -> str:
        share = percent(self.equal / max(self.ids, 1))
        return f"{self.equal} of {counted(self.ids, 'id')} equal ({share}) in {counted(self.items, 'item')}"


@dataclass(frozen=True)
class Gate:
    distance: float
    latent_error: float
    equal_share: float = 0.0
    # A share of a handful of ids says little, so fewer than this many get the allowance of this many.
    enough_ids: int = 1000
    # For 16 bits: how far an id may be from the one that the path's own latents give. Rounding moves the latents so
    # far that a wrong id could pass for a rounded one, but the quantizer after them must still be right.
    own_distance: float | None = None

    def fault(self, agreement: Agreement) -> str | None:
        """What is wrong, or None."""
        if not agreement.latent_error <= self.latent_error:
            return f"the latents differ by {agreement.latent_error:.2g}, over the limit of {self.latent_error:g}"
        if not agreement.distance < self.distance:
            return f"an unequal id lies {agreement.distance:.2g} from its boundary, past the {self.distance:g} allowed"
        if agreement.ids - agreement.equal > (1 - self.equal_share) * max(agreement.ids, self.enough_ids):
            return f"under {self.equal_share:.1%} of the ids are equal"
        return None
