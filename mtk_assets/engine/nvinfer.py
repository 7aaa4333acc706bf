"""Write nvinfer's config from a template, which is a GLib key file or YAML."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from mtk_assets.digests import digest_of, file_digest
from mtk_assets.errors import InputError, brief

Changes = Mapping[str, str | None]  # None removes a key

# With any of these, nvinfer answers an engine that it cannot use by building another, and only warns.
REBUILD_KEYS = ("onnx-file", "model-file", "proto-file", "uff-file", "tlt-encoded-model", "engine-create-func-name")
PATH_KEYS = ("custom-lib-path", "labelfile-path", "int8-calib-file", "mean-file", "custom-network-config")

NO_PARSING = """\
[property]
gie-unique-id=1
net-scale-factor=0.00392156862745098
model-color-format=0
# 100 runs no parser and needs no labels.
network-type=100
"""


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
                headers += [index] * (group == "property")
            elif group and (entry := re.fullmatch(r"([^#;=][^=]*?)\s*=\s*(.*)", line)):
                if group == "property":
                    self.keys[index] = entry[1]
                    self.properties[entry[1]] = re.sub(r"\\([\\s])", lambda m: m[1].replace("s", " "), entry[2])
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
        self.group, self.entries = group, [(str(key.value), key, value) for key, value in group.value]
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
        for key, value in (("process-mode", "2"), ("input-tensor-from-meta", "1"), ("input-tensor-meta", "1")):
            if self._word(key) == value:
                raise InputError(path, f"with {key}={value}, nvinfer would infer nothing in this pipeline. Remove it.")

        # nvinfer starts a relative path from its config's folder, and the copy will be in another.
        folder = path.resolve().parent if path else Path()
        self.paths = {key: folder / properties[key] for key in PATH_KEYS if properties.get(key)}
        self.paths |= {key: file for key, file in (("custom-lib-path", parser), ("labelfile-path", labels)) if file}
        for key in ("custom-lib-path", "labelfile-path"):
            if key in self.paths and not self.paths[key].is_file():
                raise InputError(self.paths[key], f"no such file. It is nvinfer's {key}.")

    @property
    def digest(self) -> str:
        files = {key: file_digest(file) for key, file in self.paths.items() if file.is_file()}
        return digest_of([self.path and file_digest(self.path), files])

    @property
    def notes(self) -> list[str]:
        if not self.path:
            return ["With no nvinfer template, parsing of the model's outputs was not measured."]
        if (interval := self._word("interval")).isdecimal() and int(interval):
            return [f"The template has interval={interval}: only one batch in {int(interval) + 1} was inferred."]
        return []

    def write(self, folder: Path, name: str, engine: Path, batch: int) -> Path:
        own = {"batch-size": batch, "model-engine-file": engine, **self.paths}
        text = self.file.changed({**dict.fromkeys(REBUILD_KEYS), **{key: str(value) for key, value in own.items()}})
        config = folder / f"{name}{self.file.suffix}"
        config.write_text(text, encoding="utf-8", errors="surrogateescape")
        return config

    def _word(self, key: str) -> str:
        return self.file.properties.get(key, "").partition("#")[0].strip()


def _read(path: Path) -> KeyFile | YamlFile:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")  # GLib allows any bytes in a comment
        suffix = path.suffix.lower()
        return YamlFile(text, suffix) if suffix in (".yml", ".yaml") else KeyFile(text)
    except OSError as error:
        raise InputError(path, f"cannot be read: {brief(error)}.") from None
    except (ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<file>", ', "at ").split())
        raise InputError(path, f"is not an nvinfer config (a key file or YAML, in UTF-8): {cause}.") from None
