"""Run an outside tool so that it can neither hang a run nor outlive one."""

import os
import selectors
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

# Tools translate and colour their messages, and those are parsed.
PLAIN_OUTPUT = {"LC_ALL": "C.UTF-8", "LANGUAGE": "C", "GST_DEBUG_NO_COLOR": "1"}


@dataclass(frozen=True)
class Finished:
    code: int | None  # negative for a signal, and None if the tool was stopped for its silence
    out: str
    err: str

    @property
    def log(self) -> str:
        return f"{self.out}\n{self.err}"

    @property
    def ending(self) -> str:
        if self.code is None:
            return "it hung, and was stopped"
        return f"it was killed by signal {-self.code}" if self.code < 0 else f"it exited with code {self.code}"


def locate(*names: str) -> str | None:
    """The first of these programs that exists, each being a path or a name on PATH."""
    return next((os.path.abspath(path) for name in names if (path := shutil.which(os.path.expanduser(name)))), None)


def run(command: Sequence[str], idle_timeout: float, cwd: Path | None = None) -> Finished:
    """Run to the end, or until the tool has printed nothing for `idle_timeout` seconds."""
    with _process_group() as group:
        tool = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=os.environ | PLAIN_OUTPUT,
            process_group=group,
        )
        with tool:
            assert tool.stdout
            assert tool.stderr
            printed = {tool.stdout.fileno(): bytearray(), tool.stderr.fileno(): bytearray()}
            try:
                code = tool.wait(idle_timeout) if _drain(printed, idle_timeout) else None
            except subprocess.TimeoutExpired:
                code = None
            finally:
                tool.kill()
    out, err = (text.decode(errors="replace") for text in printed.values())
    return Finished(code, out, err)


def ask(*command: str) -> str:
    """What an optional tool prints, or nothing if it is absent or fails."""
    try:
        answer = run(command, idle_timeout=60)
    except OSError:
        return ""
    return answer.out.strip() if answer.code == 0 else ""


def _drain(printed: Mapping[int, bytearray], idle_timeout: float) -> bool:
    """Read these pipes until all close. False if they fall silent first."""
    with selectors.DefaultSelector() as selector:
        for pipe in printed:
            selector.register(pipe, selectors.EVENT_READ)
        while selector.get_map():
            if not (ready := selector.select(idle_timeout)):
                return False
            for key, _ in ready:
                if chunk := os.read(key.fd, 1 << 16):
                    printed[key.fd].extend(chunk)
                else:
                    selector.unregister(key.fd)
    return True


@contextmanager
def _process_group() -> Iterator[int]:
    """A process group that is killed when this block ends, or when this process does, even by SIGKILL.

    Its leader waits for the end of a pipe that only this process holds, and then kills its own group.
    """
    with subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0) as leader:
        yield leader.pid
