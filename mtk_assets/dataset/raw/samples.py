"""Read the samples of a raw-media dataset, without NeMo and without decoding their media."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from megatron.energon import DefaultGenericWebdatasetFactory, Sample, basic_sample_keys, edataclass, stateless
from megatron.energon.epathlib import EPath
from megatron.energon.flavors.webdataset.field_access import field_access, split_field_access

from mtk_assets.dataset.loading.batches import SampleError
from mtk_assets.errors import brief
from mtk_assets.sources.names import AUDIO, IMAGES, VIDEO

KINDS = {"image": IMAGES, "video": VIDEO, "audio": AUDIO}


@edataclass
class MediaSample(Sample):
    """What a task encoder is given in place of NeMo's sample types. A field that the dataset lacks is None."""

    image: Any = None
    video: Any = None
    audio: Any = None
    offset: Any = None
    duration: Any = None
    text: Any = None
    caption: Any = None
    conversations: Any = None
    context: Any = None
    answers: Any = None
    answer_weights: Any = None
    images: Any = None
    videos: Any = None
    audios: Any = None


FIELDS = [field.name for field in dataclasses.fields(MediaSample) if not field.name.startswith("__")]


def _kind(part: str) -> str | None:
    return next((kind for kind, suffixes in KINDS.items() if Path(f"a.{part}").suffix.lower() in suffixes), None)


def _with_text_decoded(parts: dict[str, Any]) -> dict[str, Any]:
    decoded = dict(parts)
    for part, data in parts.items():
        if (suffix := part.rpartition(".")[2].lower()) in ("json", "txt", "text"):
            try:
                text = data.decode("utf-8-sig")
                decoded[part] = json.loads(text) if suffix == "json" else text
            except ValueError as error:
                raise SampleError(f"sample {parts['__key__']}: its {part} cannot be read: {brief(error)}.") from None
    return decoded


class MediaFactory(DefaultGenericWebdatasetFactory):
    """Follows a dataset.yaml's `field_map` or `sample_loader`, whatever its `sample_type` says."""

    __sample_type__ = MediaSample

    def __init__(self, path: EPath, *, decoder: Any = None, field_map: dict[str, str] | None = None, **kwargs: Any):
        self._fields = {name: split_field_access(access) for name, access in (field_map or {}).items()}
        if field_map:
            kwargs |= {"sample_loader": self._follow_map, "part_filter": lambda _: True}
        super().__init__(path, **kwargs)

    def load_sample(self, sample: Any) -> MediaSample:
        try:
            try:
                return super().load_sample(sample)
            except (TypeError, AttributeError):
                # A loader that was written for NeMo parses bytes, and one from Energon's template expects parsed JSON.
                return super().load_sample(_with_text_decoded(sample))
        except (TypeError, KeyError) as error:
            cause = f"the dataset's sample_loader fails with {type(error).__name__}: {brief(error)}"
            raise SampleError(f"sample {sample['__key__']}: {cause}.") from error

    def _follow_map(self, parts: dict[str, Any]) -> dict[str, Any]:
        named = {option[0] for options in self._fields.values() for option in options}
        decoded = _with_text_decoded({part: parts[part] for part in {"__key__", *named} & set(parts)})
        unnamed = {_kind(part) for part in parts if part not in named}
        # Samples may differ in which media they have. But a slip in the map must not lose any, or their times.
        timed = any(_kind(part) in ("audio", "video") for part in parts)
        optional = set(KINDS) - unnamed | (set() if timed else {"offset", "duration"})
        found = {}
        for name, options in self._fields.items():
            try:
                found[name] = field_access(decoded, options)
            except (ValueError, IndexError):
                if name not in optional:
                    has = ", ".join(sorted(part for part in parts if not part.startswith("__")))
                    cause = f"has nothing where field_map looks for {name}. Its parts are {has}."
                    raise SampleError(f"sample {parts['__key__']}: {cause}") from None
        return found


@stateless
def from_crude(parts: dict[str, Any]) -> MediaSample:
    """With no field_map, a part's suffix says what it is, and the `json` part holds the other fields."""
    decoded = _with_text_decoded(parts)
    stored = decoded["json"] if isinstance(decoded.get("json"), dict) else {}
    fields = {name: stored.get(name) for name in FIELDS if name.removesuffix("s") not in KINDS}
    fields["text"] = decoded.get("txt", fields["text"])
    media = {f"{kind}s": [parts[part] for part in parts if _kind(part) == kind] for kind in KINDS}
    return MediaSample(**basic_sample_keys(parts), **fields, **media)
