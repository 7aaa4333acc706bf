"""Decoding functions for a child process to import."""

import ctypes
import os
import resource
import signal
import time
from unittest import mock

import psutil

from mtk_assets.sources import segments
from mtk_assets.sources.segments import source_audio


def misbehaving(source, limits):
    """Goes wrong in the way that the file's name says, after it has given some sound."""
    yield from source_audio(source, limits)
    if "crash" in source.name:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    elif "hang" in source.name:
        time.sleep(3600)
    elif "stop" in source.name:
        os.kill(os.getpid(), signal.SIGSTOP)
    elif "raise" in source.name:
        raise ZeroDivisionError("division by zero")


def counting_passes(source, limits):
    """How often decoding this segment opened its file."""
    with mock.patch.object(segments, "read_channels", wraps=segments.read_channels) as opened:
        list(source_audio(source, limits))
    yield opened.call_count


def capped(source, limits, function, *args):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (256 << 20), before[1]))
    try:
        yield from function(source, limits, *args)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
