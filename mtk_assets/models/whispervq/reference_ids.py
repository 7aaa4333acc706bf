"""The reference path's ids for a stable sample of the sources, as JSON files to test other implementations against."""

import json
from collections.abc import Iterable
from typing import Any

from mtk_assets.core.digests import digest_of
from mtk_assets.core.store import Store
from mtk_assets.pipeline.model import Model
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.sources.listing import Source
from mtk_assets.tables.format import FORMAT_VERSION, Outcome
from mtk_assets.tables.producer import reading

INDEX = "index.json"


def ids_json(ids: Iterable[int]) -> str:
    listed = [int(value) for value in ids]
    return json.dumps({"count": len(listed), "ids": listed})


def update_reference_ids(store: Store, sources: list[Source], model: Model, size: int) -> dict[str, Any]:
    """Write `ids/<source>.json` for the readable sources of lowest digest, so that adding files moves few of them.

    Each holds the source's first 30 s, which bounds the cost. Returns the index, which is stored beside them.
    """
    before, verifier = _read_index(store), Verifier(model)
    recipe = model.recipe.model_dump(exclude_none=True)
    done = before["sources"] if before.get("recipe") == recipe else {}
    sample: dict[str, str] = {}
    for source in sorted(sources, key=lambda source: (source.digest, source.name)):
        if len(sample) == size:
            break
        if source.error or source.digest in sample.values():
            continue
        name = f"ids/{source.name}.json"
        if done.get(source.name) != source.digest or not store.exists(name):
            outcome = Outcome(source.digest)
            with reading(source, outcome):
                items = model.items(source)
                first = next(items)
                for _ in items:  # a file that is cut off says so only at its end
                    pass
            if outcome.status != "ok":
                continue
            store.remove(INDEX)  # if this run is killed, the old index must not vouch for the new file
            store.write(name, ids_json(verifier.expected(first.data).ids).encode() + b"\n")
        sample[source.name] = source.digest

    for name in before["sources"].keys() - sample.keys():
        store.remove(f"ids/{name}.json")
    index = {"format_version": FORMAT_VERSION, "weights": model.checkpoint.label, "recipe": recipe, "sources": sample}
    index["digest"] = digest_of([recipe, sample])
    store.write(INDEX, json.dumps(index, indent=1).encode())
    return index


def _read_index(store: Store) -> dict[str, Any]:
    try:
        return json.loads(store.read(INDEX))
    except (FileNotFoundError, ValueError):
        store.remove("ids")
        return {"sources": {}}
