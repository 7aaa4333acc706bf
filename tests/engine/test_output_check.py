import numpy as np
import pytest

from mtk_assets.engine.clip import open_clip
from mtk_assets.engine.output_check import compare

WANTED = np.array([[1.0, -10.0], [2.0, 4.0], [3.0, 5.0]])


def compared(outputs, wanted=WANTED):
    return compare(outputs, [{"out": row[None]} for row in wanted], tolerance=0.02)


@pytest.mark.parametrize(("change", "passed"), [(0.19, True), (0.21, False)])
def test_the_error_is_a_share_of_the_largest_value_and_names_its_row(change, passed):
    got = WANTED.copy()
    got[2, 0] += change

    check = compared({"out": got})

    assert (check.passed, check.error) == (passed, pytest.approx(change / 10))
    assert "row 2" in check.summary


@pytest.mark.parametrize(
    "outputs", [{"other": WANTED}, {"out": WANTED[:1]}, {"out": WANTED[:, :1]}, {"out": WANTED * np.inf}]
)
def test_outputs_that_cannot_be_compared_fail(outputs):
    assert not compared(outputs).passed


FOUND = [np.array([[0, 600, 0.9], [0, 20, 0.6]]), np.empty((0, 3)), np.array([[0, 300, 0.7]])]  # image, x, score


@pytest.mark.parametrize(
    ("rows", "passed"),
    [
        pytest.param([[0, 600, 0.9], [0, 20, 0.6], [2, 300, 0.7]], True, id="right"),
        pytest.param([[0, 600, 0.9], [0, 20, 0.6], [1, 300, 0.7]], False, id="wrong image"),
        pytest.param([[0, 600, 0.9], [0, 20, 0.5], [2, 300, 0.7]], False, id="wrong score"),
        pytest.param([[0, 600, 0.9], [2, 300, 0.7]], False, id="one lost"),
    ],
)
def test_rows_of_detections(rows, passed):
    assert compare({"out": np.array(rows)}, [{"out": found} for found in FOUND], 0.02).passed is passed


def test_finding_nothing_proves_nothing():
    check = compare({"out": FOUND[1]}, [{"out": FOUND[1]}] * 3, 0.02)

    assert not check.passed
    assert "finds nothing" in check.summary


def test_it_says_when_the_model_ignores_its_input():
    check = compared({"out": np.ones((3, 2))}, np.ones((3, 2)))

    assert check.passed
    assert "mixed rows would not show" in check.summary


def test_there_can_be_more_different_images_than_frames(clip):
    images = open_clip(clip).different_images(400, 16, 16)

    assert len({image.tobytes() for image in images}) == 400
