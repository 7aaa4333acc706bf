"""What the assets of every group share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dagster as dg

from mtk_assets.core.store import Store
from mtk_assets.errors import MtkError, from_os_error
from mtk_assets.parity.reports import Report

RETRY_DELAYS = (10, 60)  # seconds


@contextmanager
def reported(context: dg.AssetExecutionContext) -> Iterator[None]:
    """Send mtk's log to the run's, retry what may pass, and show any other MtkError as its message alone."""

    class ToRun(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            context.log.log(record.levelno, record.getMessage())

    logger, handler = logging.getLogger("mtk_assets"), ToRun()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    except (MtkError, OSError) as raised:
        error = raised if isinstance(raised, MtkError) else from_os_error(raised)
        if error.transient and context.retry_number < len(RETRY_DELAYS):
            delay = RETRY_DELAYS[context.retry_number]
            logger.warning("%s Trying again in %d s.", error, delay)
            raise dg.RetryRequested(max_retries=len(RETRY_DELAYS), seconds_to_wait=delay) from None
        raise dg.Failure(str(error), {"exit_code": error.exit_code}, allow_retries=False) from None
    finally:
        logger.removeHandler(handler)


def report_files(report: Report, out: Store) -> dict[str, Any]:
    return {
        "dagster/uri": out.where(f"{report.stem}.json"),
        "page": dg.MetadataValue.path(out.where(f"{report.stem}.html")),
    }
