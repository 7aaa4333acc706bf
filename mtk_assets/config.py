"""Read the settings: mtk.toml, then MTK_* variables over it, then a command's flags over those."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import Field, PrivateAttr, ValidationError, create_model

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.files import is_url, read_text
from mtk_assets.core.settings import AutomationSettings, GpuSettings, Section, StorageSettings
from mtk_assets.dataset.settings import BLENDED, FORMATS, TrainingSettings, dataset_name
from mtk_assets.engine.settings import EngineSettings
from mtk_assets.errors import InputError, MtkError, from_os_error
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.segmenting.settings import SegmentSettings

log = logging.getLogger(__name__)

Sections = Mapping[str, Mapping[str, Any]]
Given = dict[str, tuple[Any, str]]  # "section.key": its value, and where that came from

OTHER_VARIABLES = ("MTK_CONFIG", "MTK_WEBHOOK_URL")  # the second is a secret, and settings are stored with each run
# Kubernetes sets these in every pod, for a service whose name begins with "mtk".
SERVICE_VARIABLE = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_[0-9]+_\w+)")

CORPUS_SECTIONS = [*(spec.section for spec in TOKENIZERS), "segment", "training"]
NOT_INHERITED = ("sources", "deps", "out")
PINS = ("revision", "digest", "decoder_digest")  # of one checkpoint, so a corpus with another does not inherit them
TOKENIZER_FOLDERS = [name for spec in TOKENIZERS for name in (spec.extra_asset, spec.tokens_asset) if name]
# The assets that have a folder under storage.root, where a corpus of the same name would have its own.
FOLDERS = {
    *TOKENIZER_FOLDERS,
    *map(dataset_name, FORMATS),
    BLENDED,
    *"codec_parity_report token_parity_report".split(),
    *"onnx_model dynamic_engine bs_opt production_engine".split(),
}


class _Shared(Section):
    storage: StorageSettings = Field(default_factory=StorageSettings)
    gpu: GpuSettings = Field(default_factory=GpuSettings)
    hub: HubClient = Field(default_factory=HubClient)
    automation: AutomationSettings = Field(default_factory=AutomationSettings)


_sections: dict[str, Any] = {spec.section: (spec.settings, Field(default_factory=spec.settings)) for spec in TOKENIZERS}
_WithTokenizers: Any = create_model("WithTokenizers", __base__=_Shared, **_sections)


class Config(_WithTokenizers):
    """An attribute for each section of mtk.toml, a tokenizer's included."""

    segment: SegmentSettings = Field(default_factory=SegmentSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    parity: ParitySettings = Field(default_factory=ParitySettings)
    _named: dict[str, "Config"] = PrivateAttr(default_factory=dict)

    @property
    def corpora(self) -> dict[str, "Config"]:
        """Each corpus's settings by its name, with ROOT/NAME as its root. The top-level sections come first, as ""."""
        return {"": self, **self._named}

    @property
    def outputs(self) -> list[str]:
        """Where this corpus's tables, datasets and engines go, resolved so that two paths to one place are equal."""
        places = [self.storage.location(spec.tokens_asset) for spec in self.tokenizers]
        if places:
            formats = dict.fromkeys(["energon", self.training.format])
            places += [self.training.location(format, self.storage.location) for format in formats]
        if self.engine.model:
            places.append(f"{self.engine.folder or self.storage.root}/bs_opt")
        # A dataset is a link to its version, so only the folder above is resolved.
        return [place if is_url(place) else str(Path(place).parent.resolve() / Path(place).name) for place in places]

    def for_each_corpus(self, visit: Callable[[str, "Config"], None]) -> None:
        """The top-level sections come first, as "". One corpus's fault stops no other, and is raised at the end."""
        faults: dict[str, MtkError] = {}
        for name, corpus in self.corpora.items():
            try:
                visit(name, corpus)
            except (MtkError, OSError) as error:
                if len(self.corpora) == 1 or isinstance(error, BrokenPipeError):  # `| head` is no corpus's fault
                    raise
                fault = error if isinstance(error, MtkError) else from_os_error(error)
                log.warning("%s", fault)
                faults[f"corpus {name}" if name else "the top-level sections"] = fault
        if faults:
            summary = MtkError(f"{', '.join(faults)}: failed, for the reasons above.")
            summary.exit_code = max(fault.exit_code for fault in faults.values())
            raise summary

    def made_tables(self) -> list[str]:
        """The locations of this one corpus's tables that have a version."""
        from mtk_assets.tables.table import Table

        locations = map(self.storage.location, TOKENIZER_FOLDERS)
        return [location for location in locations if Table(location).versions()]

    def dataset_locations(self) -> list[str]:
        return [self.training.location(format, self.storage.location) for format in FORMATS]

    def section_of(self, spec: TokenizerSpec) -> Any:
        return getattr(self, spec.section)

    @property
    def tokenizers(self) -> list[TokenizerSpec]:
        """The tokenizers that have sources."""
        return [spec for spec in TOKENIZERS if self.section_of(spec).sources]

    @property
    def clips_manifest(self) -> str:
        """Where the clips of `segment.sources` go: the manifest that this corpus's audio tokenizers read."""
        named = {self.section_of(spec).sources for spec in self.tokenizers if spec.modality == "audio"}
        if len(named) != 1 or is_url(manifest := named.pop()) or not manifest.lower().endswith(".jsonl"):
            way_out = 'Give the audio tokenizers beside it one local manifest, as in [mimi] sources = "clips.jsonl".'
            raise InputError("segment.sources", f"the clips of {self.segment.sources} have no place to go. {way_out}")
        return manifest

    def open_model(self, spec: TokenizerSpec) -> Any:
        return spec.open(self.section_of(spec), self.gpu, self.hub)


KEYS = [f"{name}.{key}" for name, section in Config() for key in type(section).model_fields]
CORPUS_KEYS = [f"corpus.NAME.{key}" for key in KEYS if key.partition(".")[0] in CORPUS_SECTIONS]


def config_file() -> Path | None:
    """The file that MTK_CONFIG names, or else mtk.toml in the working folder, or in the dg project around it."""
    if named := os.environ.get("MTK_CONFIG"):
        return Path(named).expanduser().absolute()
    # dg finds its project from any folder inside it, and must not be shown the demo there.
    projects = (folder for folder in Path.cwd().parents if os.path.exists(folder / "dg.toml"))
    files = (folder / "mtk.toml" for folder in chain([Path.cwd()], islice(projects, 1)))
    return next(filter(Path.exists, files), None)


def load_config(base: Path | Sections | None = None, **flags: Mapping[str, Any]) -> Config:
    """The settings in force. `base` takes the place of mtk.toml.

    `flags` go by section, as in `gpu={"device": "cpu"}`, and None means not given.
    """
    base = config_file() or {} if base is None else base
    origin = str(base) if isinstance(base, Path) else "settings"
    sections = dict(_read(base) if isinstance(base, Path) else base)
    corpora = sections.pop("corpus", {})
    # A relative path in the file starts from the file's folder, and a typed one from the working folder.
    folder = base.parent if isinstance(base, Path) else Path()
    typed = _from_variables() | _from_sections(flags, "arguments")
    given = _from_sections(sections, origin) | typed
    for key, (_, where) in given.items():
        if key not in KEYS:
            raise InputError(where, f"{key} is not a setting.{_suggest(key, KEYS)}")
    config = Config(**{name: _section(name, given, folder, set(typed)) for name in Config.model_fields})

    for name, tables in corpora.items():
        own = _corpus_entries(name, tables, origin)
        if twin := next((other for other in config._named if other.lower() == name.lower()), None):
            cause = f"corpora {twin} and {name} would share a folder on a disk that ignores case. Rename one."
            raise InputError(origin, cause)
        entries, label = _inherited(given, own) | own, f"corpus.{name}."
        corpus = Config(
            storage=config.storage.model_copy(update={"root": config.storage.location(name)}),
            parity=ParitySettings(**config.parity.model_dump(include={"min_equal_share", "sample_rows"})),
            **{section: getattr(config, section) for section in ("gpu", "hub", "automation")},
            **{section: _section(section, entries, folder, typed.keys() - own, label) for section in CORPUS_SECTIONS},
        )
        if not corpus.tokenizers:
            raise InputError(origin, f"corpus {name} has no sources. {_form(name, _meant(tables))}")
        config._named[name] = corpus
    if corpora:
        _require_separate_outputs(config, origin)
    return config


def is_name(word: object) -> bool:
    """Whether Dagster accepts the word as a group's name, and as part of a step's name."""
    return isinstance(word, str) and bool(re.fullmatch(r"\w+", word, re.ASCII))


def _form(name: str = "NAME", section: str = "speech") -> str:
    return f'Write [corpus.{name}.{section}], and under it sources = "PATH".'


def _meant(tables: Sections) -> str:
    """The tokenizer's section to show in an error's example: one that the corpus already has, if any."""
    return next((spec.section for spec in TOKENIZERS if spec.section in tables), "speech")


def _corpus_entries(name: str, tables: Any, origin: str) -> Given:
    if not isinstance(tables, Mapping):
        raise InputError(origin, f"corpus.{name} is not a table. {_form()}")
    meant = _meant(tables)
    if not is_name(name):
        form = _form(re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "talks", meant)
        raise InputError(origin, f"a corpus cannot be called {name!r}: Dagster takes letters, digits and _. {form}")
    if name.lower() in FOLDERS:
        form = _form("talks", meant)
        raise InputError(origin, f"a corpus cannot be called {name}, which is an asset's folder. {form}")
    for section, table in tables.items():
        if section not in CORPUS_SECTIONS or not isinstance(table, Mapping):
            form = _form("NAME", name) if name in CORPUS_SECTIONS else _form(name, meant)
            cause = f"corpus.{name}.{section} is not one of a corpus's sections: {', '.join(CORPUS_SECTIONS)}. {form}"
            raise InputError(origin, cause)
    entries = _from_sections(tables, origin)
    for key in entries:
        if key not in KEYS:
            known = [each.replace("NAME", name, 1) for each in CORPUS_KEYS]
            raise InputError(origin, f"corpus.{name}.{key} is not a setting.{_suggest(f'corpus.{name}.{key}', known)}")
    return entries


def _inherited(given: Given, own: Given) -> Given:
    def passes(section: str, key: str) -> bool:
        checkpoint = "segment.asr" if section == "segment" else f"{section}.checkpoint"
        another = checkpoint in own and own[checkpoint][0] != given.get(checkpoint, [None])[0]
        return key not in NOT_INHERITED and not (another and key in PINS)

    return {key: entry for key, entry in given.items() if passes(*key.split("."))}


def _require_separate_outputs(config: Config, origin: str) -> None:
    writers: dict[str, str] = {}
    for name, corpus in config.corpora.items():
        for output in corpus.outputs:
            if (first := writers.setdefault(output, name)) != name:
                both = f"corpora {first} and {name}" if first else f"the top-level sections and corpus {name}"
                way_out = (
                    f'Give each its own, as in [corpus.{name}.training] out = "datasets/{name}", or leave out unset.'
                )
                raise InputError(origin, f"{both} both write to {output}. {way_out}")


def _section(name: str, given: Given, folder: Path, typed: set[str], label: str = "") -> Any:
    start = f"{name}."
    entries = {key.removeprefix(start): entry for key, entry in given.items() if key.startswith(start)}
    context = {"folder": folder, "typed": {key.removeprefix(start) for key in typed if key.startswith(start)}}
    try:
        section: Any = Config.model_fields[name].annotation
        return section.model_validate({key: value for key, (value, _) in entries.items()}, context=context)
    except ValidationError as error:
        first = error.errors()[0]
        key, cause = str(next(iter(first["loc"]), "")), first["msg"].removeprefix("Value error, ")
        if key not in entries:
            raise InputError(f"{label}{name} settings", f"{cause}.") from None
        value, origin = entries[key]
        if key == "sources" and isinstance(value, list):
            cause = f"it is one folder, manifest, shard or glob. For several, make each a corpus. {_form(section=name)}"
        raise InputError(origin, f"{label}{name}.{key} cannot be {value!r}: {cause.removesuffix('.')}.") from None


def _read(file: Path) -> Sections:
    try:
        tables = tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise InputError(file, f"is not valid TOML: {error}.") from None
    for name, table in tables.items():
        if name == "corpus" and not isinstance(table, dict):
            raise InputError(file, f"corpus must be tables with names. {_form()}")
        if not isinstance(table, dict):
            raise InputError(file, f"{name} stands outside any [section].{_suggest(name, KEYS)}")
    return tables


def _from_sections(sections: Sections, origin: str) -> Given:
    return {
        f"{section}.{key}": (value, origin)
        for section, table in sections.items()
        for key, value in table.items()
        if value is not None
    }


def variable_of(key: str) -> str:
    return f"MTK_{key.replace('.', '_').upper()}"


def _from_variables() -> Given:
    variables = {variable_of(key): key for key in KEYS}
    given = {}
    for name, value in os.environ.items():
        if name.startswith("MTK_") and name not in OTHER_VARIABLES and value:
            if name in variables:
                given[variables[name]] = (value, name)
            elif not SERVICE_VARIABLE.fullmatch(name):
                # A slip in a setting's name would change the result, but other programs may use the prefix too.
                if close := difflib.get_close_matches(name.upper(), [*variables, *OTHER_VARIABLES], n=1, cutoff=0.85):
                    raise InputError(name, f"is not a setting. Did you mean {close[0]}?")
                log.warning("%s is not a setting, and is ignored. docs/settings.md lists them.", name)
    return given


def _suggest(word: str, known: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else " docs/settings.md lists them."
