import errno

import dagster as dg
import pytest

from mtk_assets.assets import reporting
from mtk_assets.assets.scope import TOP_LEVEL
from mtk_assets.errors import CheckFailed, InputError, Unreachable


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (OSError(errno.ESTALE, "Stale file handle", "a.wav"), 3),
        (Unreachable("a.wav", "the hub is down."), 3),
        (FileNotFoundError(errno.ENOENT, "No such file", "a.wav"), 1),
        (InputError("a.wav", "is empty."), 1),
        (CheckFailed("a.wav: does not match."), 1),
    ],
)
def test_only_what_may_pass_is_retried(error, attempts, monkeypatch):
    monkeypatch.setattr(reporting, "RETRY_DELAYS", (0, 0))
    seen = []

    @dg.asset
    def failing(context: dg.AssetExecutionContext) -> None:
        with reporting.reported(context, TOP_LEVEL):
            seen.append(context.retry_number)
            raise error

    (failure,) = dg.materialize([failing], raise_on_error=False).get_step_failure_events()

    assert len(seen) == attempts
    assert failure.step_failure_data.user_failure_data.description.startswith("a.wav: ")
