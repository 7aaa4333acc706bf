import shutil

import pytest

from tests.codec.checkpoints import CODEC_GOLDENS, open_codec, write_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def codec(model):
    return open_codec(model)


@pytest.fixture
def captures(tmp_path):
    """Copy some of the golden streams to a folder. 0 and 1 are clean."""

    def copy(*numbers):
        folder = tmp_path / "captures"
        folder.mkdir(exist_ok=True)
        for number in numbers:
            for file in (CODEC_GOLDENS / "captures").glob(f"*_{number}.*"):
                shutil.copy(file, folder)
        return folder

    return copy
