"""Look at a prepared dataset, and tell Energon how to read it. Nothing is written into it."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from megatron.energon import TaskEncoder, WorkerConfig, load_dataset
from megatron.energon.flavors.webdataset.empty_dataset_error import EmptyDatasetError

from mtk_assets.core.digests import digest_of, file_digest
from mtk_assets.core.files import is_url
from mtk_assets.core.store import Store
from mtk_assets.dataset.blend import blend_or_same
from mtk_assets.dataset.format import Info, array_part, read_info
from mtk_assets.dataset.loading.configs import entries, keys, read_metadataset, read_yaml
from mtk_assets.dataset.loading.encoder import AVLMTaskEncoder
from mtk_assets.dataset.raw.samples import FIELDS, MediaFactory
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import Spelling, in_order
from mtk_assets.dataset.versions import INFO, META, hold_version
from mtk_assets.dataset.vocabulary import add_tokens
from mtk_assets.errors import InputError, brief

NO_SHARE = "has a weight or repetitions of 0 or less. To leave a dataset out, remove its entry."


class Prepared:
    """A folder, or a metadataset's folders, with each link resolved once. While it lives, `mtk gc` spares them.

    `pins` maps a link to the folder to read in its place, as when a run resumes on an earlier version.
    """

    def __init__(self, path: str | Path, pins: Mapping[str, str] | None = None) -> None:
        self.given = str(path) if is_url(path) else blend_or_same(os.path.abspath(os.path.expanduser(path)))
        self.versions = dict(pins or {})  # the folder that each path led to
        self.exports: dict[Path, Info] = {}
        self.raw = False
        self._identities: list[Any] = []
        self._scratch = tempfile.TemporaryDirectory(prefix="mtk-")
        if self.given.endswith(".jsonl"):
            cause = "has no splits, so validation would see the training data. Name it in a metadataset."
            raise InputError(path, cause)
        self._inspect(self.given)
        for stream in in_order(stream for info in self.exports.values() for stream in info.spelling.streams):
            recipes = [info.recipes[stream] for info in self.exports.values() if stream in info.recipes]
            if len({recipe.checkpoint for recipe in recipes}) > 1:
                raise InputError(path, f"blends {stream} ids from different checkpoints, which share no meaning.")
            if len({recipe.codebooks for recipe in recipes}) > 1:
                raise InputError(path, f"blends {stream} ids that have different numbers of codebooks.")

    @property
    def digest(self) -> str:
        return digest_of(self._identities)

    @property
    def spelling(self) -> Spelling:
        spellings = [info.spelling for info in self.exports.values()]
        merged = spellings[0] if spellings else Spelling.of(TrainingSettings())
        for each in spellings:
            for stream, markers in each.markers.items():
                if merged.markers.get(stream, markers) != markers:
                    cause = "blends exports that have different markers. Export them with the same."
                    raise InputError(self.given, cause)
                codebooks = each.codebooks.get(stream, 1)
                merged = merged.with_stream(stream, each.sizes[stream], codebooks, each.pattern(stream), markers)
        return merged

    def arguments(self, encoder: TaskEncoder, dataset_config: str | None) -> dict[str, str]:
        """Energon's `path` and `dataset_config`, for mtk's own task encoder or for a user's."""
        return self._resolved({"path": self.given, "dataset_config": dataset_config}, Path(), encoder)

    def sizes(self, split: str, encoder: TaskEncoder, options: Mapping[str, Any]) -> list[tuple[int, float]]:
        """For each blended dataset, the samples that it has in a split, and how often an epoch repeats them."""
        where = self.arguments(encoder, options.get("dataset_config"))
        where |= {name: options[name] for name in options.keys() & {"split_config"}}
        workers = WorkerConfig(rank=0, world_size=1, num_workers=0)
        try:
            loaded = load_dataset(**where).get_datasets(training=False, split_part=split, worker_config=workers)
            shares = [share for each in loaded.datasets for share in (each.weight, each.repetitions)]
            if split == "train" and any(share is not None and share <= 0 for share in shares):
                raise InputError(self.given, NO_SHARE)
            return [(_length(each.dataset), each.repetitions or 1) for each in loaded.datasets]
        except ZeroDivisionError:  # by the sum of the weights
            raise InputError(self.given, NO_SHARE) from None
        except (AssertionError, KeyError, ValueError, OSError, ImportError, EmptyDatasetError) as error:
            if isinstance(error, KeyError) and error.args == (split,):  # a metadataset that does not declare it
                return []
            if not isinstance(error, EmptyDatasetError) and not str(error).startswith("Invalid split part"):
                raise InputError(self.given, f"Energon cannot open it: {brief(error)}.") from error
            if len(self.versions) > 2:  # a metadataset, and several datasets
                raise InputError(self.given, f"blends a dataset whose {split} split is empty. Take it out.") from None
            return []

    def _locate(self, path: str, base: Path) -> Path:
        link = os.path.abspath(base / Path(path).expanduser())
        return Path(self.versions.setdefault(link, os.path.realpath(link)))

    def _inspect(self, path: str, base: Path = Path(), inside: tuple[Path, ...] = ()) -> None:
        if is_url(path):
            self.raw = True
            self._identities.append(path)
        elif (place := self._locate(path, base)).suffix == ".yaml" and place.is_file():
            if place in inside:
                raise InputError(inside[-1], f"names {path}, so it would blend itself. Remove that entry.")
            self._identities.append(place.read_bytes().hex())
            for entry in entries(read_metadataset(place)):
                self._inspect(entry["path"], place.parent, (*inside, place))
        elif (place / INFO).exists():
            hold_version(place, self)
            self.exports[place] = read_info(place)
            if (kind := self.exports[place].format) != "energon":
                raise InputError(base / path, f"is a {kind} export, but this needs one made with --format energon.")
            self._identities.append(self.exports[place].digest)
        elif any((place / META / name).exists() for name in (".info.json", ".info.yaml")):
            self.raw = True
            names = ("index.uuid", "split.yaml", "dataset.yaml", "sample_loader.py", ".info.json", ".info.yaml")
            self._identities += [file.read_bytes().hex() for name in names if (file := place / META / name).exists()]
        elif place.suffix == ".jsonl" and place.is_file():
            self.raw = True
            self._identities.append(file_digest(place))
        elif place.is_file():
            raise InputError(base / path, "is a file, but a metadataset's name ends in .yaml. Rename it if it is one.")
        else:
            cause = f"has no {META} with an index" if place.exists() else "does not exist"
            raise InputError(base / path, f"{cause}. Give a dataset made by `mtk dataset export` or `energon prepare`.")

    def _resolved(self, entry: dict[str, Any], base: Path, encoder: TaskEncoder) -> dict[str, Any]:
        """A reference to a dataset, changed to name its resolved folder and a config that can be loaded."""
        entry = {key: value for key, value in entry.items() if value is not None}
        if is_url(entry["path"]):
            return entry
        place = self._locate(entry["path"], base)
        if place.is_dir():
            config = self._replacement_config(place, entry.get("dataset_config"), encoder)
            return entry | {"path": str(place)} | ({"dataset_config": self._write(config)} if config else {})
        # A metadataset with aux or join has files beside it, so Energon must read it where it is.
        if place.suffix == ".yaml" and not {"aux", "join"} & keys(blend := read_metadataset(place)):
            for inner in entries(blend):
                inner.update(self._resolved(inner, place.parent, encoder))
            return entry | {"path": self._write(blend)}
        return entry | {"path": str(place)}

    def _replacement_config(self, folder: Path, name: str | None, encoder: TaskEncoder) -> dict[str, Any] | None:
        """What to read in place of the dataset's own config, if anything."""
        is_default = isinstance(encoder, AVLMTaskEncoder)
        if folder in self.exports and (is_default or (encoder.cookers and not name)):
            crude = read_yaml(folder / META / "crude.yaml")
            # mtk's encoder would read the text and the stored media only to throw them away.
            arrays = map(array_part, self.exports[folder].spelling.streams)
            return crude | {"part_filter": ["json", *arrays]} if is_default else crude
        config = read_yaml(file := folder / META / (name or "dataset.yaml"))
        sample_type = config.pop("sample_type", None)
        if not isinstance(sample_type, dict) or not (
            is_default or sample_type.get("__module__", "").startswith("nemo.")
        ):
            return None
        if unknown := [name for name in config.get("field_map", ()) if name not in FIELDS]:
            raise InputError(file, f"field_map has {unknown[0]}, which is not one of {', '.join(FIELDS)}.")
        return config | {"__module__": MediaFactory.__module__, "__class__": MediaFactory.__name__}

    def _write(self, config: dict[str, Any]) -> str:
        text, store = yaml.safe_dump(config, sort_keys=False), Store(self._scratch.name)
        store.write(name := f"{digest_of(text)}.yaml", text.encode())
        return store.path(name)


def add_media_tokens(tokenizer: Any, dataset: str | Path | None = None) -> int:
    """Add the media tokens that a Hugging Face tokenizer lacks, and return how many. Resize the embeddings afterwards.

    They are those of the export or metadataset at `dataset`, which must be given.
    Example: `add_media_tokens(tokenizer, "data")`, then `model.resize_token_embeddings(len(tokenizer))`.
    """
    if not dataset:
        example = 'add_media_tokens(tokenizer, "data")'
        raise InputError("dataset", f"is missing, and the tokens depend on it. Give an export's path: {example}.")
    if (path := Path(blend_or_same(os.path.expanduser(dataset)))).is_file():
        return add_tokens(tokenizer, Prepared(path).spelling)
    return add_tokens(tokenizer, read_info(path).spelling)


def _length(factory: Any) -> int:
    """A dataset's number of samples. Energon's own length ignores a metadataset's `subset`."""
    start, stop = factory.subset.compute_subset(len(factory)) if factory.subset else (0, len(factory))
    return stop - start
