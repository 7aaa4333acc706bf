import signal
import subprocess
import sys
import time

import psutil
import pytest

from mtk_assets.core.process import run

# It starts a tool that has a child of its own, as a wrapper script would.
CALLER = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job, or nohup, may have them ignored
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
run = runpy.run_path(sys.argv[1])["run"]
run([sys.argv[2], "--onnx=model.onnx", "--minShapes=a:1", "--maxShapes=a:1", "--saveEngine=out"], idle_timeout=300)
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(pid):
    """A process that has died, and that nothing has collected, does not count."""
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("cancel", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_outlives_a_cancelled_run(nvidia, model, cancel):
    nvidia.act(build="hang")
    with subprocess.Popen(
        [sys.executable, "-c", CALLER, run.__code__.co_filename, nvidia.folder / "trtexec"]
    ) as caller:
        eventually((nvidia.folder / "pids").exists)
        pids = (nvidia.folder / "pids").read_text().split()
        assert all(map(alive, pids))

        caller.send_signal(cancel)
        assert caller.wait(60) == -cancel

    eventually(lambda: not any(map(alive, pids)))


def test_both_streams_are_read_in_full_in_a_plain_locale():
    script = "import os, sys; sys.stderr.write('e' * 10**6); os.write(1, os.environb[b'LANGUAGE'] + b'\\xff'); exit(3)"

    done = run([sys.executable, "-c", script], idle_timeout=60)

    assert (done.code, done.out, len(done.err)) == (3, "C\ufffd", 10**6)
