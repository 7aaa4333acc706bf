"""Run Dagster's own processes for a test."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

WORKSPACE = Path(__file__).parents[1] / "workspace.yaml"


@contextmanager
def dagster_process(program, *arguments):
    """In the working folder, with `home` there as its DAGSTER_HOME, and its output in dagster.log."""
    Path("home").mkdir(exist_ok=True)
    Path("home/dagster.yaml").write_text("telemetry: {enabled: false}\nnux: {enabled: false}\n")
    command = [Path(sys.executable).with_name(program), *arguments, "-w", WORKSPACE]
    environment = os.environ | {"DAGSTER_HOME": str(Path("home").absolute())}
    with (
        open("dagster.log", "w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, Path("dagster.log").read_text()[-5000:]
        time.sleep(0.25)
    return value
