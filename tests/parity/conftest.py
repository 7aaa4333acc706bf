import pytest

from tests.support.codec import open_codec


@pytest.fixture(scope="session")
def model(codec_checkpoint):
    return codec_checkpoint


@pytest.fixture(scope="session")
def codec(model):
    return open_codec(model)
