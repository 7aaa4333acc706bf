"""What the assets of every group share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from mtk_assets.errors import MtkError


@contextmanager
def reported(context: dg.AssetExecutionContext) -> Iterator[None]:
    """Send mtk's log to the run's, and turn an MtkError into a failure that shows only its message."""

    class ToRun(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            context.log.log(record.levelno, record.getMessage())

    logger, handler = logging.getLogger("mtk_assets"), ToRun()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    except MtkError as error:
        raise dg.Failure(str(error), {"exit_code": error.exit_code}, allow_retries=False) from None
    finally:
        logger.removeHandler(handler)
