"""The CPU back end: PyAV decodes each stream on a thread of its own, and ONNX Runtime runs the batches."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np

from mtk_assets.engine.backends.base import RunFolders, processor
from mtk_assets.engine.backends.tools import OnnxRuntime
from mtk_assets.engine.clip import Clip
from mtk_assets.engine.model import MAX_BYTES, Model, Outputs
from mtk_assets.engine.search import Measurement
from mtk_assets.engine.settings import MAX_BATCH, BackendName
from mtk_assets.errors import InputError, MtkError, brief

QUEUED = 2  # frames that a decoder may be ahead
PROBE_SECONDS = (0.1, 0.5)  # to warm up, and to measure
PIPELINE_SECONDS = (0.4, 1.5)


class CpuBackend:
    name: BackendName = "cpu"
    suffix = ".onnx"
    fps_allowance = 0.1
    output_tolerance = 0.001

    def __init__(self, model: Model, clip: Clip, runtime: OnnxRuntime, idle_timeout: float) -> None:
        if sum(file.stat().st_size for file in model.files) > MAX_BYTES:
            raise InputError(model.path, "is over 2 GiB with its weights, which only the NVIDIA back end can take.")
        self.model, self.clip, self.runtime, self.idle_timeout = model, clip, runtime, idle_timeout
        self.precision = model.weight_type
        self.tools = {name: version(name) for name in ("onnxruntime", "av")}
        self.hardware = processor(runtime.cores())
        # An optimized graph has the memory layout that suits this processor's vector width.
        self.builder = {"onnxruntime": self.tools["onnxruntime"], "cpu": self.hardware["cpu"]}
        self.pipeline = {"stages": "decode, scale, batch, infer"}

    def start(self, folders: RunFolders) -> list[str]:
        return ["Parsing of the model's outputs was not measured."]

    def build(self, engine: Path, smallest: int, largest: int, caches: Path, log: Path) -> None:
        with _errors_naming(self.model.path, "optimize"):
            graph = self.model.with_shape(largest if smallest == largest else None)
            self.runtime.session(graph, optimize=True, save_to=engine)

    def largest_batch(self, engine: Path) -> int:
        return MAX_BATCH

    def probe(self, engine: Path, batch: int, folders: RunFolders) -> float:
        inputs = self.model.tensor(self.clip.different_images(1, self.model.height, self.model.width)).repeat(batch, 0)
        with _errors_naming(engine, "run"):
            session = self.runtime.session(engine)
            return rate(lambda: self.model.infer(session, inputs), *PROBE_SECONDS)

    def run(self, engine: Path, streams: int, folders: RunFolders) -> Measurement:
        def one_batch() -> None:
            frames = [source.get(timeout=self.idle_timeout) for source in sources]
            for frame in frames:
                if isinstance(frame, Exception):
                    raise frame
            self.model.infer(session, self.model.tensor(np.stack(frames)))

        try:
            session = self.runtime.session(engine)
            with self._playing(streams) as sources:
                return Measurement(streams, rate(one_batch, *PIPELINE_SECONDS))
        except queue.Empty:
            return Measurement(streams, fault=f"it hung: a stream gave no frame for {self.idle_timeout:g} s")
        except Exception as error:  # out of memory, threads or open files, in any of three libraries
            return Measurement(streams, fault=brief(error))

    def infer(self, engine: Path, inputs: np.ndarray) -> Outputs:
        with _errors_naming(engine, "run"):
            return self.model.infer(self.runtime.session(engine), inputs)

    @contextlib.contextmanager
    def _playing(self, streams: int) -> Iterator[list[queue.Queue]]:
        """A queue for each stream, fed with the clip's frames in a loop, or with the error that ended them."""
        stop = threading.Event()

        def play(source: queue.Queue) -> None:
            try:
                while not stop.is_set():
                    for image in self.clip.images(self.model.height, self.model.width):
                        source.put(image)
                        if stop.is_set():
                            return
            except Exception as error:
                source.put(error)

        sources: list[queue.Queue] = [queue.Queue(QUEUED) for _ in range(streams)]
        with ThreadPoolExecutor(streams, thread_name_prefix="mtk-stream") as threads:
            try:
                for source in sources:
                    threads.submit(play, source)
                yield sources
            finally:
                stop.set()
                for source in sources:  # room for each thread's last frame, after which it sees the stop
                    with contextlib.suppress(queue.Empty):
                        for _ in range(QUEUED):
                            source.get_nowait()


def rate(step: Callable[[], object], warm_up: float, seconds: float) -> float:
    """Steps a second, over whole steps. The warm-up also uses the frames that were decoded during start-up."""
    for duration in (warm_up, seconds):
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < duration or count <= QUEUED:
            step()
            count += 1
    return count / elapsed


@contextlib.contextmanager
def _errors_naming(file: Path, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower class
        raise MtkError(f"{file}: ONNX Runtime could not {action} it: {brief(error)}.") from None
