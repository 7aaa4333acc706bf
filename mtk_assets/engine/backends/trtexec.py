"""What to tell trtexec 8.6 to 11, and how to read its answers."""

import bisect
import re
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mtk_assets.core.process import Finished
from mtk_assets.engine.backends.base import UNKNOWN, Timing
from mtk_assets.engine.backends.tools import TensorRT
from mtk_assets.engine.model import Model, Tensors
from mtk_assets.engine.settings import MAX_BATCH
from mtk_assets.errors import MtkError, brief

LONG_IDLE_TIMEOUT = 4 * 3600  # it prints nothing while it times kernels, or writes large outputs as text
WARM_UP_MS, PROBE_SECONDS = 2000, 10
ONE_QUERY = ["--warmUp=0", "--duration=0", "--iterations=1"]

_ADVICE = {
    "incompatible device|Serialization|deserialization failed": (
        "An engine loads only on the TensorRT version and the kind of GPU that built it. Build it again here."
    ),
    "Static dimension mismatch|Cannot find input tensor|Valid range for profile|dimension in profile": (
        "The engine must take the model's input name, height and width, and every batch from 1 to its largest."
    ),
    "Plugin not found|could not find plugin": "Name the plugin's library: --trtexec-args=--staticPlugins=FILE.",
    "TimingCache creation failed": "Remove the timing cache, which is the .cache file beside the log.",
}


class Trtexec:
    def __init__(self, tensorrt: TensorRT, idle_timeout: float, extra: Sequence[str] = ()) -> None:
        """`extra` is for every build and every run, since a plugin or a DLA core is needed by both."""
        self.tensorrt, self.idle_timeout, self.extra = tensorrt, idle_timeout, extra

    @cached_property
    def help(self) -> str:
        return self.tensorrt.help()

    @property
    def version(self) -> str:
        return parse_version(self.help)

    @property
    def major(self) -> int:
        return 0 if self.version == UNKNOWN else int(self.version.partition(".")[0])

    @property
    def takes_precision(self) -> bool:
        """From TensorRT 11 on, the types in the ONNX file decide."""
        return self.major < 11

    @cached_property
    def gpu(self) -> str:
        """The GPU that trtexec picks. It names that before it reads the engine, so an empty one will do."""
        with tempfile.NamedTemporaryFile(suffix=".engine") as empty:
            log = self.tensorrt.run([f"--loadEngine={empty.name}"], self.idle_timeout).log
        if found := re.search(r"Selected Device: (.+)[\s\S]*?Compute Capability: (\S+)", log):
            return f"{found[1].strip()}, compute capability {found[2]}"
        return self.tensorrt.query_gpus("name").replace("\n", ", ") or UNKNOWN

    def build(
        self, model: Model, engine: Path, batches: tuple[int, int], flags: Sequence[str], cache: Path, log: Path
    ) -> None:
        arguments = [f"--onnx={model.path}", f"--saveEngine={engine}", f"--timingCacheFile={cache}", "--skipInference"]
        # trtexec refuses a shape for an input that the file fixes.
        if dynamic := [name for name in model.shapes(1) if name not in model.static_inputs]:
            smallest, largest = (_shapes(model, batch, dynamic) for batch in batches)
            arguments += [f"--minShapes={smallest}", f"--optShapes={largest}", f"--maxShapes={largest}"]
        done = self._run([*arguments, *flags], LONG_IDLE_TIMEOUT)
        _require_success(done, f"{model.path}: trtexec could not build it for a batch of {batches[1]}", log)
        if not (engine.exists() and engine.stat().st_size):
            cause = _first_error(done) or "it reported no error"
            raise MtkError(f"{model.path}: trtexec wrote no engine: {cause}. Its log is {log}.")

    def probe(self, model: Model, engine: Path, batch: int, log: Path) -> Timing:
        timing = [f"--warmUp={WARM_UP_MS}", f"--duration={PROBE_SECONDS}"]
        if self.major < 11:
            timing.append("--noDataTransfers")
        done = self._load(model, engine, batch, timing, busy=WARM_UP_MS / 1000 + PROBE_SECONDS)
        _require_success(done, f"{engine}: trtexec could not run it at a batch of {batch}", log)
        if not (qps := parse_qps(done.out)):
            raise MtkError(f"{engine}: trtexec printed no throughput at a batch of {batch}. Its log is {log}.")
        return Timing(qps, *parse_latency(done.out))

    def memory(self, model: Model, engine: Path, batch: int) -> float | None:
        return parse_memory(self._load(model, engine, batch, ONE_QUERY).log)

    def largest_batch(self, model: Model, engine: Path) -> int:
        flags = [*ONE_QUERY, "--dumpOptimizationProfile"] if self.major >= 10 else ONE_QUERY

        def once(batch: int) -> Finished:
            return self._load(model, engine, batch, flags)

        smallest = model.batch_for(1)
        _require_success(done := once(smallest), f"{engine}: trtexec could not run it at a batch of {smallest}")
        if model.fixed_batch:
            return model.fixed_batch
        # 8.6 states the limit only when it refuses a shape.
        if stated := parse_largest_batch(done.log) or parse_largest_batch(once(MAX_BATCH + 1).log):
            return min(stated, MAX_BATCH)
        return 1 + bisect.bisect(range(2, MAX_BATCH + 1), False, key=lambda batch: fault(once(batch)) is not None)

    def infer(self, model: Model, engine: Path, inputs: Tensors) -> Tensors:
        batch, files = len(inputs[model.input_name]), []
        with tempfile.TemporaryDirectory() as scratch:  # --loadInputs splits at colons, so it gets bare file names
            for index, (name, tensor) in enumerate(inputs.items()):
                narrowed = tensor.dtype == np.int64 and self.major < 10  # TensorRT has int64 from version 10
                (tensor.astype(np.int32) if narrowed else tensor).tofile(Path(scratch, f"in{index}.bin"))
                files.append(f"{name}:in{index}.bin")
            flags = [f"--loadInputs={','.join(files)}", "--exportOutput=out.json", *ONE_QUERY]
            done = self._load(model, engine, batch, flags, Path(scratch), LONG_IDLE_TIMEOUT)
            _require_success(done, f"{engine}: trtexec could not run it at a batch of {batch}")
            try:
                return parse_outputs(Path(scratch, "out.json").read_bytes())
            except (OSError, ValueError) as error:
                raise MtkError(f"{engine}: the outputs that trtexec exported cannot be read: {brief(error)}.") from None

    def _load(
        self, model: Model, engine: Path, batch: int, flags: list[str], cwd: Path | None = None, busy: float = 0
    ) -> Finished:
        """`busy` is how long these flags may keep it silent."""
        arguments = [f"--loadEngine={engine}", f"--shapes={_shapes(model, batch, model.shapes(batch))}", *flags]
        if "--noCudaGraph" in self.help:  # TensorRT 11 captures a graph by default, and earlier releases do not
            arguments.append("--noCudaGraph")
        return self._run(arguments, self.idle_timeout + busy, cwd)

    def _run(self, arguments: list[str], idle_timeout: float, cwd: Path | None = None) -> Finished:
        once_each = dict.fromkeys([*arguments, *self.extra])  # trtexec refuses a flag that is given twice
        return self.tensorrt.run(list(once_each), idle_timeout, cwd)


def _shapes(model: Model, batch: int, names: Iterable[str]) -> str:
    shapes = model.shapes(batch)
    return ",".join(f"{name}:{'x'.join(map(str, shapes[name]))}" for name in names)


def _require_success(done: Finished, failure: str, log: Path | None = None) -> None:
    if log:
        log.write_text(done.log)
    if cause := fault(done):
        advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, done.log)]
        if log:
            advice.append(f"Its log is {log}.")
        raise MtkError(" ".join([f"{failure}: {cause}.", *advice]))


def fault(done: Finished) -> str | None:
    """Why a run failed. One that passes may log errors too, such as for an allocation that it then retries."""
    if done.code == 0 and re.search("^&&&& PASSED", done.log, re.MULTILINE):
        return None
    if error := _first_error(done):
        return error
    if done.code != 0:
        return "; ".join([done.ending, *done.err.strip().rstrip(".").splitlines()[-1:]])
    return "it did not print PASSED"


def _first_error(done: Finished) -> str | None:
    found = re.search(r"^(?:\[[^\]\n]*\] )?\[E\] +(\S.*)", done.log, re.MULTILINE)
    return found[1].strip(". \r") if found else None


def parse_version(log: str) -> str:
    """v8601 is 8.6.1. From 10 on the minor version has two digits: v100300 is 10.3.0."""
    found = re.search(r"\[TensorRT v(?:(\d)(\d)|(\d\d)(\d\d))(\d\d)\]", log)
    return ".".join(str(int(part)) for part in found.groups() if part) if found else UNKNOWN


def parse_qps(log: str) -> float | None:
    found = re.search(r"Throughput: (\d+(?:\.\d*)?(?:e[+-]\d+)?) qps", log)
    return float(found[1]) if found else None


def parse_latency(log: str) -> list[float]:
    """The median and the 99th percentile in milliseconds, or nothing."""
    found = re.search(r"\] Latency: .*median = (\S+) ms.*percentile\(99%\) = (\S+) ms", log)
    return [float(number) for number in found.groups()] if found else []


def parse_memory(log: str) -> float | None:
    """The MiB of GPU memory that TensorRT holds once the engine can run. Some builds log only zeros."""
    found = re.search(r"allocation in IExecutionContext creation: .*now: CPU \d+, GPU ([1-9]\d*) \(MiB\)", log)
    return float(found[1]) if found else None


def parse_largest_batch(log: str) -> int | None:
    wordings = [
        r"\(profile 0\): min=.*, max=",
        r"Valid range for profile 0: \[[\d,]+\]\.\.\[",
        r"at index 0, maximum dimension in profile is ",
    ]
    found = re.search(rf"(?:{'|'.join(wordings)})(\d+)", log)
    return int(found[1]) if found else None


def parse_outputs(text: bytes) -> Tensors:
    """Read --exportOutput. It spells NaN and infinity as JSON does not, and can hold a hundred million numbers."""
    tensors = re.finditer(rb'"name" : "(.*?)"\s*, "dimensions" : "(\w*)"\s*, "values" : \[([^\]]*)\]', text)
    return {
        found[1].decode(): np.fromstring(found[3], np.float32, sep=",").reshape([int(n) for n in found[2].split(b"x")])
        for found in tensors
    }
