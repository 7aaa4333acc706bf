"""The DeepStream pipeline: its command line, nvinfer's config, and the rate or the fault that its output shows."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from mtk_assets.core.digests import digest_of, file_digest
from mtk_assets.core.process import Finished
from mtk_assets.engine.clip import Clip
from mtk_assets.engine.layout import ordinary_file
from mtk_assets.engine.search import Measurement
from mtk_assets.errors import InputError, MtkError, brief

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

Changes = Mapping[str, str | None]  # None removes a key

# With any of these, nvinfer answers an engine that it cannot use by building another, and only warns.
REBUILD_KEYS = ("onnx-file", "model-file", "proto-file", "uff-file", "tlt-encoded-model", "engine-create-func-name")
PATH_KEYS = ("custom-lib-path", "labelfile-path", "int8-calib-file", "mean-file", "ip-tensor-file")
MAX_TEMPLATE_BYTES, MAX_LABEL_BYTES = 1 << 18, 1 << 24

NO_PARSING = """\
[property]
gie-unique-id=1
net-scale-factor=0.00392156862745098
model-color-format=0
# 100 runs no parser and needs no labels.
network-type=100
"""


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


class KeyFile:
    """Edited by line, so that comments and every other key stay as they are."""

    suffix = ".txt"

    def __init__(self, text: str) -> None:
        self.lines = text.rstrip("\n").split("\n")
        self.keys: dict[int, str] = {}  # of the property group, by line
        self.properties: dict[str, str] = {}
        group, headers = None, []
        for index, line in enumerate(line.strip() for line in self.lines):
            if header := re.fullmatch(r"\[([^\]]+)\]", line):
                group = header[1]
                if group == "property":
                    headers.append(index)
            elif group and (entry := re.fullmatch(r"([^#;=][^=]*)=\s*(.*)", line)):
                if group == "property":
                    self.keys[index] = key = entry[1].rstrip()
                    self.properties[key] = re.sub(r"\\([\\s])", lambda m: m[1].replace("s", " "), entry[2])
            elif line and not line.startswith("#"):
                raise ValueError(f"line {index + 1} is not a [group], a key=value in a group, or a # comment")
        if not headers:
            raise ValueError("it has no [property] group")
        self.header = headers[0]

    def changed(self, changes: Changes) -> str:
        escapes = str.maketrans({"\\": r"\\", "\n": r"\n", "\r": r"\r"})
        lines = [line for index, line in enumerate(self.lines) if self.keys.get(index) not in changes]
        added = [f"{key}={value.translate(escapes)}" for key, value in changes.items() if value is not None]
        return "\n".join([*lines[: self.header + 1], *added, *lines[self.header + 1 :], ""])


class YamlFile:
    """Edited as nodes, so that every other value keeps its spelling."""

    def __init__(self, text: str, suffix: str) -> None:
        self.suffix, self.root = suffix, yaml.compose(io.StringIO(text), yaml.SafeLoader)
        groups = self.root.value if isinstance(self.root, yaml.MappingNode) else []
        group = next((value for key, value in groups if key.value == "property"), None)
        if not isinstance(group, yaml.MappingNode):
            raise ValueError("it has no property: mapping")
        self.group = group
        self.entries = [(key.value, key, value) for key, value in group.value if isinstance(key, yaml.ScalarNode)]
        self.properties = {name: value.value for name, _, value in self.entries if isinstance(value, yaml.ScalarNode)}

    def changed(self, changes: Changes) -> str:
        def node(text: str) -> yaml.ScalarNode:
            return yaml.ScalarNode(f"tag:yaml.org,2002:{'int' if text.isdecimal() else 'str'}", text)

        added = [(node(key), node(value)) for key, value in changes.items() if value is not None]
        self.group.value = added + [(key, value) for name, key, value in self.entries if name not in changes]
        return yaml.serialize(self.root, allow_unicode=True, width=10_000)


class Template:
    def __init__(self, path: Path | None, parser: Path | None, labels: Path | None) -> None:
        self.path, self.file = path, _read(path) if path else KeyFile(NO_PARSING)
        properties = self.file.properties
        for key, value in (("process-mode", "2"), ("input-tensor-from-meta", "1"), ("input-tensor-from-meta", "true")):
            if self._word(key) == value:
                raise InputError(path, f"with {key}={value}, nvinfer would infer nothing in this pipeline. Remove it.")

        # nvinfer starts a relative path from its config's folder, and the copy will be in another.
        folder = path.resolve().parent if path else Path()
        self.paths = {key: folder / properties[key] for key in PATH_KEYS if properties.get(key)}
        self.paths |= {key: file for key, file in (("custom-lib-path", parser), ("labelfile-path", labels)) if file}
        for key in ("custom-lib-path", "labelfile-path"):
            if key in self.paths and not self.paths[key].is_file():
                raise InputError(self.paths[key], f"no such file. It is nvinfer's {key}.")
        self.labels = _text(self.paths["labelfile-path"], MAX_LABEL_BYTES) if "labelfile-path" in self.paths else None

    @property
    def digest(self) -> str:
        files = {key: file_digest(file) for key, file in self.paths.items() if file.is_file()}
        return digest_of([self.path and file_digest(self.path), files])

    @property
    def notes(self) -> list[str]:
        if not self.path:
            return ["With no nvinfer template, parsing of the model's outputs was not measured."]
        notes = []
        if (interval := self._word("interval")).isdecimal() and int(interval):
            notes.append(f"The template has interval={interval}: only one batch in {int(interval) + 1} was inferred.")
        if self._word("gpu-id") not in ("", "0"):
            notes.append("The template's gpu-id was left out. Choose a GPU with CUDA_VISIBLE_DEVICES.")
        return notes

    def write(self, folder: Path, name: str, engine: Path, batch: int, more: Changes | None = None) -> Path:
        own = {"batch-size": batch, "model-engine-file": engine, **self.paths, **(more or {})}
        # nvinfer would take a byte-order mark or a carriage return for part of a label.
        if self.labels is not None and _bytes(self.labels) != self.paths["labelfile-path"].read_bytes():
            own["labelfile-path"] = copy = folder / f"{name}.labels"
            copy.write_bytes(_bytes(self.labels))
        dropped = dict.fromkeys([*REBUILD_KEYS, "gpu-id"])  # the engine and the decoders are on the first GPU
        config = folder / f"{name}{self.file.suffix}"
        config.write_bytes(_bytes(self.file.changed(dropped | {key: str(value) for key, value in own.items()})))
        return config

    def _word(self, key: str) -> str:
        return self.file.properties.get(key, "").partition("#")[0].strip()


def _read(path: Path) -> KeyFile | YamlFile:
    text, suffix = _text(path, MAX_TEMPLATE_BYTES), path.suffix.lower()
    try:
        return YamlFile(text, suffix) if suffix in (".yml", ".yaml") else KeyFile(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<file>", ', "at ").split())
        raise InputError(path, f"is not an nvinfer config (a key file or YAML, in UTF-8): {cause}.") from None


def _text(path: Path, limit: int) -> str:
    """With no byte-order mark, and plain line ends. Other bytes are kept, as GLib allows any in a comment."""
    if ordinary_file(path).stat().st_size > limit:
        raise InputError(path, f"is over {limit >> 10:,} KiB, which is the limit for this file of nvinfer's.")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise InputError(path, f"cannot be read: {brief(error)}.") from None
    if "\0" in text:
        raise InputError(path, "is not UTF-8 text. Save it as UTF-8.")
    return text


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
