"""The `mtk` command. Results go to stdout, progress and logs to stderr.

Each command's module has a `register` that adds its commands. They import what is heavy only when they run.
"""

import argparse
import logging
import os
import select
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any, TextIO

from tqdm import tqdm

from mtk_assets.cli import (
    audio,
    cosmos,
    dataset,
    demo,
    doctor,
    engine,
    fetch,
    gc,
    init,
    inspect,
    parity,
    segment,
    status,
    whispervq,
)
from mtk_assets.cli.tokenize import add_tokenize
from mtk_assets.errors import MtkError, from_os_error
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.redaction import printable

# These two take the flags, and print the lines, of the scripts that they replace.
OWN_ACTIONS = {"cosmos": cosmos.add_actions, "whispervq": whispervq.add_actions}
STDOUT = 1


class _AboveProgressBars(logging.Handler):
    """Says each thing once, since several assets of one run find the same checkpoint and the same rejects."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        if line not in self.said:
            self.said.add(line)
            tqdm.write(line, file=sys.stderr)


class _Printable:
    """Results quote file names and texts, which must not steer the terminal."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return self.stream.write(printable(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtk",
        description="Turn video and speech into checked model tokens.",
        epilog="To start: mtk mimi tokenize RECORDINGS --out tokens, then mtk dataset export --table tokens --out data",
    )
    parser.add_argument("--version", action="version", version=f"mtk {version('mtk')}")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error (allowed anywhere)")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (init, demo, fetch, status, inspect, gc, segment):
        module.register(commands)
    for spec in TOKENIZERS:
        group = commands.add_parser(spec.name, help=f"tokenize {spec.modality} with {spec.title}")
        add_actions = OWN_ACTIONS.get(spec.name, audio.add_actions if spec.modality == "audio" else add_tokenize)
        add_actions(group.add_subparsers(title="commands", metavar="COMMAND", required=True), spec)
    for module in (dataset, engine, doctor, parity):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for a failed check or run, and 2 for bad usage or input."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_args([word for word in words if word != "--debug"])

    logger, handler = logging.getLogger("mtk_assets"), _AboveProgressBars()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with redirect_stdout(sys.stdout and _Printable(sys.stdout)):
            args.run(args)
        print(end="", flush=True)  # at exit, a failure to write could not be handled
    except (MtkError, OSError) as raised:
        if _reader_has_left():
            os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)  # Python flushes once more at exit
            if isinstance(raised, BrokenPipeError):
                return 141  # as if by SIGPIPE
        if "--debug" in words:
            print(printable("".join(traceback.format_exception(raised))), end="", file=sys.stderr)
        error = raised if isinstance(raised, MtkError) else from_os_error(raised)
        print(f"mtk: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("mtk: interrupted.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0


def _reader_has_left() -> bool:
    """Whether stdout is a pipe that nobody reads, as after `| head`. Any other broken pipe is a fault to report."""
    (poll := select.poll()).register(STDOUT, select.POLLERR)
    return bool(poll.poll(0))
