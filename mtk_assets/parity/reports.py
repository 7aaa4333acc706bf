"""What every report shares: it is stored as JSON, beside a page that needs no other file and draws its own charts."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel

from mtk_assets.core.store import Store
from mtk_assets.core.wording import counted, percent

if TYPE_CHECKING:
    import jinja2

MAX_STEPS = 900


class Report(BaseModel, frozen=True):
    stem: ClassVar[str]  # of its two files, and of its template

    format_version: Literal[1] = 1
    passed: bool
    stand_in: bool

    @classmethod
    def stored(cls, store: Store) -> Self | None:
        """The report of the last run. It only spares work, so one that cannot be read counts as none."""
        try:
            return cls.model_validate_json(store.read(f"{cls.stem}.json"))
        except (OSError, ValueError):
            return None

    def write(self, store: Store, run_id: str | None = None, **extras: Any) -> None:
        """The Dagster run and the `extras` are for the page alone."""
        template = templates().get_template(f"{self.stem}.html")
        page = template.render(report=self, date=datetime.now(UTC), run_id=run_id, **extras)
        store.write(f"{self.stem}.html", page.encode(errors="backslashreplace"))
        store.write(f"{self.stem}.json", self.model_dump_json().encode())


@cache
def templates() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        extensions=["jinja2.ext.do"],
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["Chart"] = Chart
    environment.filters |= {"base64": _base64, "counted": counted, "figure": _figure, "percent": percent}
    return environment


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _figure(value: float | None, form: str) -> str:
    """A dash for None, and no sign on what rounds to zero."""
    return "\N{EN DASH}" if value is None else format(value, f"z{form}" if isinstance(value, float) else form)


@dataclass(frozen=True)
class Chart:
    """The geometry of a chart of steps, in percent of its width and height. templates/parts.html draws it as SVG."""

    x_max: float
    y_min: float
    y_max: float

    def x(self, value: float) -> float:
        return round(100 * min(value / self.x_max, 1), 2)

    def y(self, value: float) -> float:
        share = min(max((value - self.y_min) / (self.y_max - self.y_min), 0), 1)
        return round(100 * (1 - share), 1)

    def path(self, values: Sequence[float], width: float, scale: float = 1) -> str:
        """One step of `width` for each value. Steps too narrow to see are merged, and keep their peak."""
        merged = math.ceil(len(values) / MAX_STEPS)
        starts = np.arange(0, len(values), merged)
        peaks = np.maximum.reduceat(np.asarray(values) * scale, starts)
        ends = np.minimum(starts + merged, len(values)) * width
        steps = "".join(f"V{self.y(peak)}H{self.x(end)}" for peak, end in zip(peaks, ends, strict=True))
        return f"M0 {self.y(peaks[0])}{steps}"

    @staticmethod
    def ticks(low: float, high: float, most: int) -> list[float]:
        """Round values from `low` to `high`."""
        least = (high - low) / most
        step = next(size for n in (1, 2, 5, 10) if (size := n * 10 ** math.floor(math.log10(least))) >= least)
        return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
