"""Decode images and animations. They always go through Pillow, since another JPEG decoder gives other pixels."""

import io
import logging
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from mtk_assets.errors import InputError, Unsuitable, brief
from mtk_assets.media.container import TRANSIENT
from mtk_assets.media.file import Media, describe, open_media
from mtk_assets.media.frame import Frame
from mtk_assets.media.limits import DEFAULT_LIMITS, Limits

log = logging.getLogger(__name__)
# Milliseconds. Browsers show a frame that asks for 10 or fewer for 100, and files are made to suit them.
TOO_SHORT, IN_ITS_PLACE = 10, 100


def read_image(media: Media, limits: Limits = DEFAULT_LIMITS) -> Image.Image:
    """RGB as a viewer shows it: upright, and with 16-bit grey scaled. Transparency is dropped."""
    with open_image(media, limits) as image:
        if scale := _unknown_scale(image):
            raise InputError(describe(media), f"{scale}, and does not say which is white. Save it in 8 or 16 bits.")
        if image.mode.startswith("I;16"):
            rgb = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8)).convert("RGB")
        else:
            rgb = image.convert("RGB")
        # exif_transpose writes every other tag back, and fails on one that a camera gave the wrong type.
        rgb.info.clear()
        rgb.getexif()[ExifTags.Base.Orientation] = _orientation(image)
        return ImageOps.exif_transpose(rgb)


def read_image_as_stored(media: Media, limits: Limits = DEFAULT_LIMITS) -> Image.Image:
    """Pillow's plain conversion to RGB, with a warning where it differs from `read_image`."""
    with open_image(media, limits) as image:
        if _orientation(image) != 1:
            log.warning("%s: its EXIF orientation is ignored here, and applied by tokenize.", describe(media))
        if image.mode.startswith("I;16"):
            log.warning("%s: its 16-bit values are clipped to 255 here, and scaled by tokenize.", describe(media))
        if scale := _unknown_scale(image):
            log.warning("%s: %s. They are read as 0 to 255 here, and refused by tokenize.", describe(media), scale)
        return image.convert("RGB")


def _unknown_scale(image: Image.Image) -> str | None:
    """Pillow reads 32-bit grey as 0 to 255. That clips larger values, and turns those from 0 to 1 black."""
    if image.mode not in ("I", "F"):
        return None
    low, high = np.min(values := np.asarray(image)), np.max(values)
    fits = low >= 0 and high <= 255 and not (image.mode == "F" and 0 < high <= 1)
    return None if fits else f"has grey values from {low:g} to {high:g}"


def _orientation(image: Image.Image) -> int:
    """EXIF's code for the turn that is still to be made. Pillow turns a TIFF as it loads it."""
    return 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)


def read_frames(paths: Sequence[Path], rate: int, limits: Limits = DEFAULT_LIMITS) -> Iterator[Frame]:
    """Images as a clip. All take the size of the first."""

    def read(index: int) -> Image.Image:
        try:
            return read_image(paths[index], limits)
        except InputError as error:
            raise InputError(paths[0].parent, f"frame {index + 1} of {len(paths)} {error.cause}") from None

    limits.check_length(str(paths[0].parent), len(paths) / rate)
    width, height = read(0).size
    with open_image(paths[0], limits) as first:
        if first.format == "PNG" and getattr(first, "is_animated", False):
            cause = "holds animated PNG files, not frames. Name them .apng to read each as a clip."
            raise InputError(paths[0].parent, cause)
    size = (Fraction(width), Fraction(height))
    for index in range(len(paths)):
        yield Frame(Fraction(index, rate), Fraction(1, rate), size, partial(read, index))


def look_unrelated(frames: Sequence[Frame]) -> bool:
    """Whether most neighbours differ in size, or by nearly as much as the pixels within each do."""
    unlike, last = 0, None
    for frame in frames:
        image = frame.image()
        size, grey = image.size, np.asarray(image.resize((32, 32), Image.Resampling.NEAREST).convert("L"), float)
        if last:
            unlike += size != last[0] or np.abs(grey - last[1]).mean() > max(0.7 * min(grey.std(), last[1].std()), 8)
        last = size, grey
    return unlike > len(frames) / 2


@contextmanager
def open_image(media: Media, limits: Limits) -> Iterator[Image.Image]:
    """Pillow decodes late, so its errors inside the block become InputErrors too."""
    with (
        open_media(media) as file,
        _pillow_errors(media),
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        Image.open(io.BufferedReader(file)) as image,
    ):
        limits.check_frame(describe(media), *image.size)
        yield image


@contextmanager
def _pillow_errors(media: Media) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InputError(describe(media), "is not an image in a known format.") from None
    except Image.DecompressionBombError:
        raise InputError(describe(media), "has too many pixels for Pillow, whatever max_pixels allows.") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        if getattr(error, "errno", None) in TRANSIENT:
            raise
        raise InputError(describe(media), f"is not a whole image: {brief(error)}.") from None


def read_animation(media: Media, limits: Limits) -> Iterator[Frame]:
    """An animated GIF, WebP, AVIF or PNG as a clip. It plays once. Transparency is dropped."""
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
