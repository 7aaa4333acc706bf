from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mtk_assets.errors import InputError
from mtk_assets.media.images import read_image, read_image_as_stored
from tests.support.clips import cut_off, noise


def test_exif_orientation_is_applied_in_bulk_and_announced_otherwise(caplog):
    (pixels,) = noise(1)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save("turned.png", exif=exif)

    assert np.array_equal(read_image(Path("turned.png")), np.rot90(pixels, -1))
    assert np.array_equal(read_image_as_stored(Path("turned.png")), pixels)
    assert "turned.png: its EXIF orientation is ignored" in caplog.text


def test_16_bit_grey_is_scaled_in_bulk_and_announced_otherwise(caplog):
    Image.fromarray(np.full((4, 4), 30_000, np.uint16)).save("deep.png")

    assert read_image(Path("deep.png")).getpixel((0, 0)) == (117, 117, 117)
    assert read_image_as_stored(Path("deep.png")).getpixel((0, 0)) == (255, 255, 255)
    assert "clipped" in caplog.text


@pytest.mark.parametrize("name", ["f.jpg", "f.png", "f.webp", "f.bmp"])
def test_a_picture_that_is_cut_off_is_refused(name):
    Image.fromarray(noise(1)[0]).save(name)

    with pytest.raises(InputError, match=f"{name}: is not a"):
        read_image(cut_off(name))
