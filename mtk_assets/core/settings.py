"""The building blocks of mtk.toml, and the sections that every group shares. A group's own are in its folder."""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from mtk_assets.core.files import is_url, set_credentials_aside

STAND_IN = "stand-in"

Precision = Literal["fp32", "fp16", "bf16"]
KernelName = Literal["auto", "plain", "onednn", "mkl", "onnxruntime", "split"]
CodePath = Literal["reference", "fast"]


def _anchor(path: Path, info: ValidationInfo) -> Path:
    from_file = info.context and info.field_name not in info.context["typed"]
    folder = info.context["folder"] if info.context and from_file else Path()
    return (folder / path.expanduser()).absolute()  # links stay as they are: a virtual environment's python is one


def _anchor_location(location: str, info: ValidationInfo) -> str:
    """Dagster shows and stores settings, so they hold no credentials. The process that loads them keeps those."""
    return set_credentials_aside(location) if is_url(location) else str(_anchor(Path(location), info))


def _anchor_checkpoint(name: str, info: ValidationInfo) -> str:
    if name == STAND_IN:
        return name
    path = _anchor(Path(name), info)
    return str(path) if name.startswith((".", "~")) or path.exists() else name


def _local(value: object) -> object:
    if isinstance(value, str) and (not value.strip() or is_url(value)):
        raise ValueError("must be a path on this machine")
    return value


def _text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or set("?#") & set(url):
        raise ValueError('must be like "https://host/folder", with no password, query or fragment')
    return url


def _zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        raise ValueError('must name a time zone, such as "Europe/Berlin"') from None


# Relative paths start from the folder of mtk.toml.
LocalPath = Annotated[Path, BeforeValidator(_local), AfterValidator(_anchor)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_text), AfterValidator(_anchor_location)]
Folder = Annotated[Location, BeforeValidator(_local)]  # a local path, as text for a resource
CheckpointName = Annotated[str, Field(min_length=1), BeforeValidator(_text), AfterValidator(_anchor_checkpoint)]
CountOrAuto = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(lambda n: None if n == "auto" else n)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{16,64}$")]  # a checkpoint's, or its first 16 digits or more


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, allow_inf_nan=False)


class StorageSettings(Section):
    root: Location = Field(default="mtk-data", description="Where assets are written: a folder or an fsspec URL.")
    base_url: Annotated[str, AfterValidator(_base_url)] | None = Field(
        default=None, description="Where a web server shows the root. The UI then gives links in place of paths."
    )

    def location(self, asset: str) -> str:
        return f"{self.root.rstrip('/')}/{asset}"


class GpuSettings(Section):
    device: str = Field(
        default="auto",
        description='Where models run: "auto", "cpu", "cuda", "cuda:N", or a list such as "cuda:0,cuda:2".',
    )
    precision: Precision = Field(default="fp32", description="The models' arithmetic. fp16 and bf16 change some ids.")
    kernel: KernelName = Field(
        default="auto", description="How the fast path multiplies matrices. auto takes the fastest."
    )
    batch_size: CountOrAuto = Field(default=None, description="Video chunks, or units of 30 s of audio, in a batch.")
    decoders: CountOrAuto = Field(default=None, description="Processes that decode media for each device.")
    ray_address: str | None = Field(default=None, description='Tokenize on this Ray cluster: "auto" or "HOST:PORT".')


class AutomationSettings(Section):
    running: bool = Field(default=False, description="Start the sensor and the schedules, without a click in the UI.")
    interval_seconds: int = Field(default=60, ge=1, description="How often the sensor looks for changes.")
    settle_seconds: float = Field(
        default=15, ge=0, description="The sensor waits until files have not changed for this long."
    )
    refresh_cron: str = Field(default="0 * * * *", description="When to pick up changes and retry failures.")
    parity_cron: str = Field(default="30 2 * * *", description="When to run the parity sweep.")
    bs_opt_cron: str = Field(default="30 4 * * 0", description="When to measure bs_opt again.")
    timezone: Annotated[str, AfterValidator(_zone)] = Field(
        default="UTC", description='The schedules\' time zone, such as "Europe/Berlin".'
    )
