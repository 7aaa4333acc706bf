"""Decode an animated GIF, WebP, AVIF or PNG as a clip."""

from collections.abc import Iterator
from fractions import Fraction

from PIL import ImageSequence

from mtk_assets.errors import Unsuitable
from mtk_assets.media.file import Media, describe
from mtk_assets.media.frame import Frame
from mtk_assets.media.images import open_image
from mtk_assets.media.limits import Limits

# Milliseconds. Browsers show a frame that asks for 10 or fewer for 100, and files are made to suit them.
TOO_SHORT, IN_ITS_PLACE = 10, 100


def read_animation(media: Media, limits: Limits) -> Iterator[Frame]:
    """It plays once. Transparency is dropped."""
    with open_image(media, limits) as image:
        if not getattr(image, "is_animated", False):
            raise Unsuitable(describe(media), "holds one image, which is not a clip.")
        time = Fraction(0)
        for frame in ImageSequence.Iterator(image):
            limits.check_frame(describe(media), *frame.size)
            pixels, shown = frame.convert("RGB"), round(frame.info.get("duration", 0))
            duration = Fraction(shown if shown > TOO_SHORT else IN_ITS_PLACE, 1000)
            limits.check_length(describe(media), float(time + duration))
            yield Frame(time, duration, (Fraction(frame.width), Fraction(frame.height)), pixels.copy)
            time += duration
