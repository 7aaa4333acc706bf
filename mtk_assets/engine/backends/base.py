"""What the search needs from a back end."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from mtk_assets.core.machine import processor_name
from mtk_assets.engine.clip import Clip
from mtk_assets.engine.model import Model, Tensors
from mtk_assets.engine.search import Measurement
from mtk_assets.engine.settings import BackendName

UNKNOWN = "unknown"


@dataclass(frozen=True)
class RunFolders:
    """Where a back end leaves the logs and configs of its runs."""

    logs: Path
    configs: Path
    stage: str = "sweep"  # part of each file's name
    errors: Path | None = None  # the pipelines' stderr, if not among the logs

    @property
    def error_log(self) -> Path:
        return self.errors or self.logs / f"ds_{self.stage}_gst_errors.log"

    def prepare(self) -> "RunFolders":
        for folder in (self.logs, self.configs, self.error_log.parent):
            folder.mkdir(parents=True, exist_ok=True)
        return self


class Timing(NamedTuple):
    """Of an engine alone: batches a second, and how long one takes."""

    qps: float
    p50_ms: float | None = None
    p99_ms: float | None = None


class Backend(Protocol):
    """One model and one clip, on one kind of hardware."""

    name: BackendName
    suffix: str  # of an engine file
    fps_allowance: float  # the defaults of these two settings
    output_tolerance: float
    noise: float  # a rate within this share of the target is measured again
    shared_cores: bool  # whether decoding and the engine compete for one processor
    memory_scope: str  # what peak_memory counts

    model: Model
    clip: Clip
    precision: str  # of the engines that it builds
    tools: dict[str, str]  # their versions
    hardware: dict[str, str]
    builder: dict[str, str]  # all that an engine depends on besides the model
    pipeline: dict[str, str]  # all else that the measured rate depends on

    def start(self, folders: RunFolders) -> list[str]:
        """Get ready to run pipelines. Returns what a reader of their rates should know."""

    def build(self, engine: Path, smallest: int, largest: int, caches: Path, log: Path) -> None:
        """Write an engine for batches from `smallest` to `largest`."""

    def largest_batch(self, engine: Path) -> int:
        """The limit of an engine that mtk did not build."""

    def probe(self, engine: Path, batch: int, folders: RunFolders) -> Timing: ...

    def run(self, engine: Path | None, streams: int, folders: RunFolders) -> Measurement:
        """Run the pipeline, or with no engine all that comes before it.

        A crash or a hang is a fault in the result, and a wrong set-up is raised.
        """

    def peak_memory(self, engine: Path, streams: int) -> float | None:
        """In MiB, or None where it cannot be had."""

    def infer(self, engine: Path, inputs: Tensors) -> Tensors: ...


def processor(cores: int) -> dict[str, str]:
    return {"cpu": processor_name(), "cores": str(cores), "system": f"{platform.system()} {platform.machine()}"}
