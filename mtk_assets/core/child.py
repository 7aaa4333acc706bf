"""Run a function in another process, where a crash or a hang costs only that call.

multiprocessing would import the user's main script again, and leave its workers alive after a SIGKILL.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from mtk_assets.errors import MtkError, brief

T = TypeVar("T")
E = TypeVar("E", bound=Exception)

SEND_BUFFER = 1 << 22  # so that a block of samples goes at once. The system may allow less.


class Pipe:
    """One end of a socket that carries pickles. An array is read straight into its place, with the GIL released."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the program has set
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER)
        self.socket, self._reader = end, end.makefile("rb")
        weakref.finalize(self, end.close)

    def send(self, value: object) -> None:
        self.socket.sendall(pickle.dumps(value, protocol=5))

    def receive(self) -> Any:
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError as error:  # the sender ended in the middle of it
            raise EOFError from error


_parent: Pipe | None = None  # in a child


class NotStarted(ChildProcessError):
    """The process ended, or could not import the function, before the call began."""


class Raised(ChildProcessError):
    """The function raised an exception that is neither an MtkError nor an OSError. A note has its traceback."""

    kind: str  # the exception's class
    package: str  # whose code raised it


class Child:
    """A process that runs one call at a time. A call raises ChildProcessError if it dies or falls silent."""

    def __init__(self, **environment: str) -> None:
        self.stopped = False
        ours, theirs = socket.socketpair()
        self.pipe = Pipe(ours)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import main; main()", str(theirs.fileno())],
                env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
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
            self.pipe.socket.settimeout(None)
            self.pipe.send(pickle.dumps((function, args)))  # apart, since the child may fail to import it
            kind, value = self.pipe.receive()  # the function's imports are done
            self.pipe.socket.settimeout(timeout)
            while kind != "end":
                kind, value = self.pipe.receive()
                if kind == "value":
                    yield value
        except TimeoutError:
            value = ChildProcessError(f"gave nothing for {timeout:g} s")
        except (EOFError, OSError):
            code = self.process.wait()
            cause = f"died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})"
            value = ChildProcessError(cause) if kind else NotStarted(cause)
        finally:
            if kind != "end":
                self.stop()
        if value is not None:
            raise value

    def stop(self) -> None:
        """Kill it without waiting, since a process that is stuck on a dead mount may take long to end."""
        self.stopped = True
        self.process.kill()
        threading.Thread(target=self.process.wait, daemon=True).start()


def still_working() -> None:
    """Reset the timeout, in a function that works for long between yields. Outside a child it does nothing."""
    if _parent:
        _parent.send(("heartbeat", None))


def _serve(pipe: Pipe) -> None:
    while True:
        call = pipe.receive()
        try:
            function, args = pickle.loads(call)
        except Exception as error:
            pipe.send(("end", _with_traceback(NotStarted, error)))
            continue
        pipe.send(("start", None))
        fault: Exception | None = None
        try:
            for value in function(*args):
                pipe.send(("value", value))
        except (MtkError, OSError) as error:
            fault = error
        except MemoryError:
            fault = ChildProcessError("ran out of memory")
        except Exception as error:
            fault = raised = _with_traceback(Raised, error)
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            raised.kind, raised.package = type(error).__name__, frame.f_globals.get("__name__", "").partition(".")[0]
        pipe.send(("end", fault))


def _with_traceback(kind: type[E], error: Exception) -> E:
    """A traceback cannot be sent to another process, but a note can."""
    fault = kind(f"failed ({type(error).__name__}: {brief(error)})")
    fault.add_note("".join(traceback.format_exception(error)).rstrip())
    return fault


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    global _parent
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _serve(_parent := Pipe(socket.socket(fileno=int(sys.argv[1]))))
    except (EOFError, OSError):
        os._exit(0)
