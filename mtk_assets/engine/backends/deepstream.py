"""The DeepStream pipeline's command line, and the judgement of its output."""

import os
import re
from pathlib import Path

from mtk_assets.core.process import Finished
from mtk_assets.engine.clip import Clip
from mtk_assets.engine.search import Measurement
from mtk_assets.errors import InputError, MtkError

DEMUXERS = {"mov": "qtdemux", "matroska": "matroskademux"}
PARSERS = {"h264": "h264parse", "hevc": "h265parse"}
MIN_FRAMES, GOOD_FRAMES = 30, 300  # some are already queued when the clock starts
MUXER_SIZE = (1280, 720)

# The new muxer resets batched-push-timeout when its first stream starts.
NEW_MUXER_CONFIG = """\
[property]
algorithm-type=1
adaptive-batching=1
max-same-source-frames=1
max-fps-control=0
overall-max-fps-n=120
overall-max-fps-d=1
# Wait up to 4 s for a full batch.
overall-min-fps-n=1
overall-min-fps-d=4
"""

# Faults that no smaller number of streams would cure.
_WRONG_SET_UP = {
    r"erroneous pipeline": "Check that DeepStream's plugins are installed: gst-inspect-1.0 nvinfer.",
    r"Backend has maxBatchSize|Trying to create engine from model files": (
        "nvinfer refused the engine. It must come from DeepStream's own TensorRT version, and fit the config. "
        "Plugins must be in its custom-lib-path or in LD_PRELOAD."
    ),
    r"Failed to load config file|Failed to parse group|Configuration file parsing failed|Could not open custom lib": (
        "Check the template and the parser library."
    ),
    r"Failed to parse (?:bboxes|classification|semantic)": "The parser does not fit the model's outputs.",
    r"^0 +INPUT +k(?!FLOAT)": "nvinfer writes float32, so the engine's image input must be float32.",
    r"Interrupt: Stopping pipeline": "The pipeline was interrupted.",
}
_ERROR_LINE = r"^(?:ERROR\b|\*\* ERROR\b|\S+ +\d+ +\S+ +ERROR +nvinfer\b).*"
# TensorRT logs a failed look-up as an error, such as for a stale name in output-blob-names, and nvinfer goes on.
_SURVIVABLE = r"(?i)ERROR: \[TRT\](?!.*(?:cuda|cudnn|cublas|myelin|memory|enqueue|execut))"


def uses_new_muxer() -> bool:
    return os.environ.get("USE_NEW_NVSTREAMMUX") == "yes"


def muxer(size: tuple[int, int] | None, config: Path) -> list[str]:
    """Properties that make it wait for full batches. The new one does not scale, and reads NEW_MUXER_CONFIG."""
    if uses_new_muxer():
        return [f"config-file-path={_quoted(config)}"]
    width, height = size or MUXER_SIZE
    return [f"width={width}", f"height={height}", "batched-push-timeout=-1"]


def source_elements(clip: Clip) -> tuple[str, str]:
    demuxer, parser = DEMUXERS.get(clip.container.partition(",")[0]), PARSERS.get(clip.codec)
    if not (demuxer and parser):
        cause = f"is {clip.codec} in {clip.container}, but the pipeline takes H.264 or H.265 in MP4, MOV or Matroska."
        raise InputError(clip.path, cause)
    return demuxer, parser


def command(clip: Clip, streams: int, muxer_properties: list[str], config: Path | None) -> list[str]:
    """gst-launch's arguments. With no config there is no nvinfer."""
    demuxer, parser = source_elements(clip)
    arguments = ["-e", "-f", "-v"]  # -f lets a segmentation fault end the process, which would otherwise spin
    for index in range(streams):
        arguments += ["filesrc", f"location={_quoted(clip.path)}"]
        arguments += f"! {demuxer} ! queue ! {parser} ! queue ! nvv4l2decoder ! queue ! mux.sink_{index}".split()
    arguments += ["nvstreammux", "name=mux", f"batch-size={streams}", *muxer_properties]
    if config:
        arguments += ["!", "queue", "!", "nvinfer", f"config-file-path={_quoted(config)}"]
    return arguments + "! queue ! fakesink name=out sync=false silent=false".split()


def _quoted(path: Path) -> str:
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", str(path)))


def judge(done: Finished, streams: int, frames: int) -> Measurement:
    """A rate, only for a run that took the whole clip to its end. The tool's own clock leaves start-up out."""
    for pattern, advice in _WRONG_SET_UP.items():
        if line := re.search(f"^.*?(?:{pattern}).*", done.log, re.MULTILINE):
            raise MtkError(f"The pipeline cannot be measured: {_message(line[0])}. {advice}")

    batches = done.out.count("last-message = chain")
    clock = re.search(r"^Execution ended after (\d+):(\d+):(\d+\.\d+)", done.out, re.MULTILINE)
    seconds = 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3]) if clock else 0
    errors = re.findall(_ERROR_LINE, done.log, re.MULTILINE)
    if fatal := [line for line in errors if not re.match(_SURVIVABLE, line)]:
        return Measurement(streams, fault=_message(fatal[0]))
    if done.code != 0:
        return Measurement(streams, fault=done.ending)
    if "Got EOS from element" not in done.out or not seconds:
        return Measurement(streams, fault="it stopped before the end of the clip")
    if batches < 0.99 * frames:
        return Measurement(streams, fault=f"only {batches} of {frames} batches came out")
    note = f"Every batch ran, but the pipeline logged: {_message(errors[0])}." if errors else None
    return Measurement(streams, min(batches, frames) / seconds, note=note)


def _message(line: str) -> str:
    """A log line without nvinfer's long prefix."""
    return re.sub(r"^.*\[UID = \d+\]: ", "", line).strip(". \r")
