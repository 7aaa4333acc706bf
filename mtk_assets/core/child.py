"""Run a function in another process, where a crash or a hang costs only that call.

multiprocessing would import the user's main script again, and leave its workers alive after a SIGKILL.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from mtk_assets.errors import MtkError, brief

T = TypeVar("T")

_parent: Connection | None = None  # in a child


class Child:
    """Raises ChildProcessError when the process dies or falls silent, or the function raises what mtk does not."""

    def __init__(self) -> None:
        self.stopped = False
        self.pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import main; main()", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # it closes when this process ends, however that is
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent
            )

    @property
    def alive(self) -> bool:
        return not self.stopped and self.process.poll() is None

    def stream(self, function: Callable[..., Iterable[T]], *args: Any, timeout: float | None = None) -> Iterator[T]:
        """What `function` yields. `timeout` is the longest wait for one value. Leaving early ends the process."""
        kind = None
        try:
            self.pipe.send((function, args))
            self.pipe.recv()  # the function's imports are done
            while self.pipe.poll(timeout):
                kind, value = self.pipe.recv()
                if kind == "end":
                    break
                if kind == "value":
                    yield value
            else:
                value = ChildProcessError(f"gave nothing for {timeout:g} s")
        except (EOFError, OSError):
            code = self.process.wait()
            value = ChildProcessError(f"died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})")
        finally:
            if kind != "end":
                self.stop()
        if value is not None:
            raise value

    def stop(self) -> None:
        """It is not waited for, since a process that is stuck on a dead mount may not end for long."""
        self.stopped = True
        self.process.kill()
        threading.Thread(target=self.process.wait, daemon=True).start()


def still_working() -> None:
    """For a function that makes progress for long before it yields. Outside a child it does nothing."""
    if _parent:
        _parent.send(("heartbeat", None))


def _serve(pipe: Connection) -> None:
    while True:
        function, args = pipe.recv()
        pipe.send(None)
        fault: Exception | None = None
        try:
            for value in function(*args):
                pipe.send(("value", value))
        except (MtkError, OSError) as error:
            fault = error
        except Exception as error:
            fault = ChildProcessError(f"failed ({type(error).__name__}: {brief(error)})")
        pipe.send(("end", fault))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    global _parent
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _serve(_parent := Connection(int(sys.argv[1])))
    except (EOFError, OSError):
        os._exit(0)
