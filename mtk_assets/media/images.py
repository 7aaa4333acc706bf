"""Decode pictures. They always go through Pillow, since another JPEG decoder gives other pixels."""

import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mtk_assets.errors import InputError, brief
from mtk_assets.media.container import Media, describe, require_content
from mtk_assets.media.frame import Frame

log = logging.getLogger(__name__)


def read_image(media: Media) -> Image.Image:
    """RGB as a viewer shows it: upright, and with 16-bit grey scaled. Transparency is dropped."""
    with _opened(media) as image:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):
            upright = Image.fromarray((np.asarray(upright) / 257).round().astype(np.uint8))
        return upright.convert("RGB")


def read_image_as_stored(path: Path) -> Image.Image:
    """Pillow's plain conversion to RGB, with a warning where it differs from `read_image`."""
    with _opened(path) as image:
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 and image.format != "TIFF":
            log.warning("%s: its EXIF orientation is ignored here, and applied by tokenize.", path)
        if image.mode.startswith("I;16"):
            log.warning("%s: its 16-bit values are clipped to 255 here, and scaled by tokenize.", path)
        return image.convert("RGB")


def read_frames(paths: Sequence[Path], rate: int) -> Iterator[Frame]:
    """Pictures as a clip. All take the size of the first."""
    width, height = read_image(paths[0]).size
    size = (Fraction(width), Fraction(height))
    for index, path in enumerate(paths):
        yield Frame(Fraction(index, rate), Fraction(1, rate), size, partial(read_image, path))


@contextmanager
def _opened(media: Media) -> Iterator[Image.Image]:
    require_content(media)
    # Read first, so that an OSError from here on is the picture's fault and not the disk's.
    data = media if isinstance(media, bytes) else media.read_bytes()
    try:
        with Image.open(io.BytesIO(data)) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(describe(media), "is not a picture in a known format.") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(describe(media), f"is not a whole picture: {brief(error)}.") from None
