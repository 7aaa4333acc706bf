"""Numbers as people read them."""

import math


def counted(count: int, noun: str, form: str = "") -> str:
    """As in "1 stream" and "2 streams". `form` is the number's format."""
    return f"{count:{form}} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """As in "12.5 s", "40.0 minutes" and "1,250.0 hours"."""
    size, unit = (3600, "hours") if seconds >= 3600 else (60, "minutes") if seconds >= 60 else (1, "s")
    return f"{seconds / size:,.1f} {unit}"


def percent(share: float, digits: int = 2) -> str:
    """Only none is 0%, and only all is 100%, so that one bad id in a million still shows."""
    least = 10 ** -(digits + 2)
    if 0 < share < least:
        return f"under {least:.{digits}%}"
    if 1 - least < share < 1:
        return f"over {1 - least:.{digits}%}"
    return f"{share:z.{digits}%}"


def short_figure(value: float) -> float:
    """Four significant digits, and at least two decimals. What is nearly 1 keeps four digits of its distance from 1."""
    nearest = min(abs(value), abs(1 - value))
    decimals = max(2, 3 - math.floor(math.log10(nearest))) if 0 < nearest < math.inf else 0
    return round(float(value), decimals) + 0.0  # the sum turns -0.0 into 0.0
