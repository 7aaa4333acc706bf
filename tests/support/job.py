"""One run, for a process of its own. Its shards are tiny and its writes slow, so that a kill often meets one."""

import errno
import os
import sys
import time

import mtk_assets.models.whispervq.reference  # noqa: F401  (takes seconds, so the fork server does it once)
from mtk_assets.tables import cache
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import update_table
from tests.support.tokenizers import producer_of, speech_model

NO_ROOM = 28


def run(folder, out, checkpoint, ready):
    os.chdir(folder)
    cache.SHARD_IDS, os.fsync = 300, lambda descriptor: time.sleep(0.05)
    producer = producer_of(speech_model(checkpoint=checkpoint), locks_devices=False)  # as on hosts of their own
    ready.set()
    try:
        update_table(Table(out), "in", producer)
    except OSError as error:
        sys.exit(NO_ROOM if error.errno == errno.ENOSPC else error)
