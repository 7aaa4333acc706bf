"""The report that `mtk doctor` prints as it goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.errors import MtkError, brief


def describe_checkpoint(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.label}, digest {checkpoint.digest[:16]}"


class Report:
    def __init__(self) -> None:
        self.problems: list[str] = []

    def heading(self, text: str) -> None:
        print(f"\n{text}")

    def fact(self, name: str, value: object) -> None:
        print(f"  {name:<18}  {value}", flush=True)

    def verdict(self, name: str, passed: bool, text: object) -> None:
        self.fact(name, f"{'ok' if passed else 'PROBLEM'}: {text}")
        if not passed:
            self.problems.append(name)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """A failure ends the block and is listed, and the report goes on."""
        try:
            yield
        except Exception as error:  # one that mtk did not foresee is what a bug report most needs
            cause = error if isinstance(error, MtkError) else f"{type(error).__name__}: {brief(error)}."
            self.verdict(name, False, cause)

    def finding(self, name: str, find: Callable[[], object]) -> None:
        with self.step(name):
            self.fact(name, find())
