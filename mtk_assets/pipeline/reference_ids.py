"""The reference path's ids for a stable sample of the sources, as JSON files to test other implementations against."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from mtk_assets.core.digests import digest_of
from mtk_assets.core.files import is_url
from mtk_assets.core.store import Store
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.names import SHARDS
from mtk_assets.sources.source import Source
from mtk_assets.tables.build import reading
from mtk_assets.tables.format import FORMAT_VERSION, Outcome

INDEX = "index.json"
LONGEST_NAME = 250  # bytes: a file name may have 255, with its ".json"


def ids_json(ids: Iterable[int]) -> str:
    listed = [int(value) for value in ids]
    return json.dumps({"count": len(listed), "ids": listed})


def in_sampling_order(corpus: Corpus, memos: Store) -> Iterator[Source]:
    """Partitions by a hash of their names, and their sources by digest, so that adding files seldom moves a sample.

    A partition is read only when it is reached. `memos` is the table that remembers what was read.
    Other implementations read channel 0, so that stands in for "auto".
    """
    for partition in sorted(corpus.chosen_partitions(memos), key=lambda partition: digest_of(partition.name)):
        for source in sorted(partition.scan(memos).sources, key=lambda source: (source.digest, source.name)):
            yield replace(source, channel=0) if source.channel == "auto" else source


def update_reference_ids(store: Store, sources: Iterable[Source], model: Model, size: int) -> dict[str, Any]:
    """Write `ids/<source>.json` for the first `size` sources that are readable and distinct.

    Each holds the source's first 30 s, which bounds the cost. Returns the index, which is stored beside them.
    """
    before, verifier = _read_index(store), Verifier(model)
    recipe = model.recipe.model_dump(exclude_none=True)
    done = before["sources"] if before.get("recipe") == recipe else {}
    sample: dict[str, str] = {}
    for source in sources:
        if source.error or source.digest in sample.values():
            continue
        name = _file_of(source.name)
        if done.get(source.name) != source.digest or not store.exists(name):
            outcome = Outcome(source.digest)
            with reading(source, outcome):
                items = model.items(source)
                first = next(items)
                for _ in items:  # a file that is cut off says so only at its end
                    pass
            if outcome.status != "ok":
                continue
            # Listed with no digest, so that if this run is killed, the next rewrites or removes the file.
            before["sources"][source.name] = ""
            store.write(INDEX, json.dumps(before | {"digest": ""}).encode())
            store.write(name, ids_json(verifier.expected(first.data).ids).encode() + b"\n")
        sample[source.name] = source.digest
        if len(sample) == size:
            break

    for name in before["sources"].keys() - sample.keys():
        store.remove(_file_of(name))
    index = {"format_version": FORMAT_VERSION, "weights": model.checkpoint.label, "recipe": recipe, "sources": sample}
    index["digest"] = digest_of([recipe, sample])
    store.write(INDEX, json.dumps(index, indent=1).encode())
    return index


def _file_of(source: str) -> str:
    """A shard's member, a URL or an absolute path is named by its digest. A long name is cut, and ends in one."""
    if source.startswith("/") or is_url(source) or any(f"{suffix}/" in source.lower() for suffix in SHARDS):
        return f"ids/{digest_of(source)[:32]}.json"
    folder, slash, name = source.rpartition("/")
    if len(name.encode()) > LONGEST_NAME:
        name = f"{name.encode()[: LONGEST_NAME - 17].decode(errors='ignore')}-{digest_of(name)[:16]}"
    return f"ids/{folder}{slash}{name}.json"


def _read_index(store: Store) -> dict[str, Any]:
    try:
        return json.loads(store.read(INDEX))
    except (FileNotFoundError, ValueError):
        return {"sources": {}}
