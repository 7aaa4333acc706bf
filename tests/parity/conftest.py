import json

import pytest

from tests.support.codec import open_codec


@pytest.fixture(scope="session")
def model(codec_checkpoint):
    return codec_checkpoint


@pytest.fixture(scope="session")
def codec(model):
    return open_codec(model)


@pytest.fixture
def tokens(mtk):
    """Run `mtk parity tokens`. Gives its exit code, and its line or else its message."""

    def run(*args):
        result = mtk("parity", "tokens", *args)
        return result.code, json.loads(result.out) if result.out else result.err

    return run
