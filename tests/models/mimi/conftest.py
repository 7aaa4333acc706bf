from functools import partial

import pytest

from tests.support.mimi import mimi_model


@pytest.fixture(scope="session")
def mimi(mimi_checkpoint):
    """Make a small Mimi. Each option is a key of [mimi] or [gpu]."""
    return partial(mimi_model, checkpoint=mimi_checkpoint)
