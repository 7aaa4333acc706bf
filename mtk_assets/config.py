"""Read the settings: mtk.toml, then MTK_* variables over it, then a command's flags over those."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, create_model

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.files import read_text
from mtk_assets.core.settings import AutomationSettings, GpuSettings, Section, StorageSettings
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.engine.settings import EngineSettings
from mtk_assets.errors import InputError
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.pipeline.spec import TokenizerSpec

log = logging.getLogger(__name__)

Sections = Mapping[str, Mapping[str, Any]]
Given = dict[str, tuple[Any, str]]  # "section.key": its value, and where that came from

OTHER_VARIABLES = ("MTK_CONFIG", "MTK_WEBHOOK_URL")  # the second is a secret, and settings are stored with each run
# Kubernetes sets these in every pod, for a service whose name begins with "mtk".
SERVICE_VARIABLE = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_[0-9]+_\w+)")


class _Shared(Section):
    storage: StorageSettings = Field(default_factory=StorageSettings)
    gpu: GpuSettings = Field(default_factory=GpuSettings)
    hub: HubClient = Field(default_factory=HubClient)
    automation: AutomationSettings = Field(default_factory=AutomationSettings)


_sections: dict[str, Any] = {spec.section: (spec.settings, Field(default_factory=spec.settings)) for spec in TOKENIZERS}
_WithTokenizers: Any = create_model("WithTokenizers", __base__=_Shared, **_sections)


class Config(_WithTokenizers):
    """An attribute for each section of mtk.toml, a tokenizer's included."""

    training: TrainingSettings = Field(default_factory=TrainingSettings)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    parity: ParitySettings = Field(default_factory=ParitySettings)

    def section_of(self, spec: TokenizerSpec) -> Any:
        return getattr(self, spec.section)

    @property
    def tokenizers(self) -> list[TokenizerSpec]:
        """Those that have sources."""
        return [spec for spec in TOKENIZERS if self.section_of(spec).sources]

    def open_model(self, spec: TokenizerSpec) -> Any:
        return spec.open(self.section_of(spec), self.gpu, self.hub)


KEYS = [f"{name}.{key}" for name, section in Config() for key in type(section).model_fields]


def config_file() -> Path | None:
    """The file that MTK_CONFIG names, or else mtk.toml in the working folder, if there is one."""
    if named := os.environ.get("MTK_CONFIG"):
        return Path(named).expanduser().absolute()
    return Path("mtk.toml").absolute() if Path("mtk.toml").exists() else None


def load_config(base: Path | Sections | None = None, **flags: Mapping[str, Any]) -> Config:
    """The settings in force. `base` takes the place of mtk.toml.

    `flags` go by section, as in `gpu={"device": "cpu"}`, and None means not given.
    """
    base = config_file() or {} if base is None else base
    saved = _from_file(base) if isinstance(base, Path) else _from_sections(base, "settings")
    typed = _from_variables() | _from_sections(flags, "arguments")
    for key, (_, origin) in (saved | typed).items():
        if key not in KEYS:
            raise InputError(origin, f"{key} is not a setting.{_suggest(key, KEYS)}")
    # A relative path in the file starts from the file's folder, and a typed one from the working folder.
    folder = base.parent if isinstance(base, Path) else Path()
    return Config(**{name: _section(name, saved | typed, folder, typed) for name in Config.model_fields})


def _section(name: str, given: Given, folder: Path, typed: Given) -> Any:
    def own(entries: Given) -> Given:
        return {key.removeprefix(f"{name}."): entry for key, entry in entries.items() if key.startswith(f"{name}.")}

    entries = own(given)
    try:
        return type(getattr(Config(), name)).model_validate(
            {key: value for key, (value, _) in entries.items()}, context={"folder": folder, "typed": set(own(typed))}
        )
    except ValidationError as error:
        first = error.errors()[0]
        key, cause = str(next(iter(first["loc"]), "")), first["msg"].removeprefix("Value error, ")
        if key not in entries:
            raise InputError(f"{name} settings", f"{cause}.") from None
        value, origin = entries[key]
        raise InputError(origin, f"{name}.{key} cannot be {value!r}: {cause}.") from None


def _from_file(file: Path) -> Given:
    try:
        tables = tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise InputError(file, f"is not valid TOML: {error}.") from None
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InputError(file, f"{name} stands outside any [section].{_suggest(name, KEYS)}")
    return _from_sections(tables, str(file))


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
