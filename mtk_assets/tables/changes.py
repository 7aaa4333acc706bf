"""How a version of a table differs from the one before. Only the partitions that differ are read."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mtk_assets.core.wording import counted
from mtk_assets.errors import InputError
from mtk_assets.tables.format import Manifest, Recipe
from mtk_assets.tables.table import Table, database

COMPARED = ["source", "digest", "rows", "text", "cues", "columns"]


class Changes(NamedTuple):
    """Counts of the sources that have rows."""

    added: int = 0
    changed: int = 0  # their content
    renamed: int = 0
    dropped: int = 0
    edited: int = 0  # their text or columns alone
    lost: int = 0  # the dropped ones of which the table has no copy left


def compare(table: Table, before: Manifest, after: Manifest) -> Changes:
    shared = {each.digest for each in before.partitions} & {each.digest for each in after.partitions}
    old, new = (version.only(lambda each: each.digest not in shared) for version in (before, after))
    if not any(each.with_rows for each in old.partitions):
        return Changes(added=sum(each.with_rows for each in new.partitions))
    with suppress(InputError), database() as connection:
        for name, version in {"old": old, "new": new}.items():
            table.scan_sources(connection, version, COMPARED).filter("rows > 0").create_view(name)
        gone = "SELECT digest FROM old ANTI JOIN new USING (source)"
        come = "SELECT digest FROM new ANTI JOIN old USING (source)"
        both = "SELECT 1 FROM old JOIN new USING (source) WHERE"

        def count(query: str) -> int:
            return connection.sql(f"SELECT count(*) FROM ({query})").fetchall()[0][0]

        lost = f"SELECT digest FROM ({gone}) ANTI JOIN new USING (digest)"
        if count(lost):
            unchanged = before.only(lambda each: each.digest in shared)
            table.scan_sources(connection, unchanged, ["digest"]).create_view("unchanged")
            lost = f"SELECT digest FROM ({lost}) ANTI JOIN unchanged USING (digest)"
        edited = " OR ".join(f"old.{name} IS DISTINCT FROM new.{name}" for name in ("text", "cues", "columns"))
        renamed = count(f"{gone} INTERSECT ALL {come}")
        return Changes(
            added=count(come) - renamed,
            changed=count(f"{both} old.digest != new.digest"),
            renamed=renamed,
            dropped=count(gone) - renamed,
            edited=count(f"{both} old.digest = new.digest AND ({edited})"),
            lost=count(lost),
        )
    fewer = before.with_rows - after.with_rows  # all that can be said where a list of sources is damaged
    return Changes(added=max(-fewer, 0), dropped=max(fewer, 0), lost=max(fewer, 0))


def version_before(table: Table, manifest: Manifest) -> Manifest | None:
    """The previous version's manifest. None if there was none, or if it is gone or damaged."""
    with suppress(InputError):
        return table.manifest(manifest.version - 1)
    return None


def describe_changes(table: Table, before: Manifest | None, after: Manifest) -> str:
    """As in "weights 1a2b… → 3c4d…, 2 sources added, 1 new reject"."""
    if before is None:
        return f"{counted(after.rows, 'row', ',')} from {counted(after.sources, 'source', ',')}"
    changes = [
        *_recipe_changes(before.recipe, after.recipe),
        *_source_changes(table, before, after),
        *_reject_changes(table, before, after),
    ]
    if more := after.skipped - before.skipped:
        changes.append(counted(abs(more), f"{'more' if more > 0 else 'fewer'} skipped source", ","))
    if before.source_root != after.source_root:
        changes.append(f"the corpus is now {after.source_root}")
    if changes:
        return ", ".join(changes)
    return "the same rows and texts, stored again" if before.digest == after.digest else "its rows or texts differ"


def _reject_changes(table: Table, before: Manifest, after: Manifest) -> Iterator[str]:
    if not (before.rejected or after.rejected):
        return
    with suppress(InputError):  # a list of rejects is damaged
        old, new = (
            {row["source"]: (row["digest"], row["cause"]) for row in table.rejects(version).to_pylist()}
            for version in (before, after)
        )
        if added := len(new.keys() - old.keys()):
            yield counted(added, "new reject", ",")
        if gone := len(old.keys() - new.keys()):
            yield f"{counted(gone, 'reject', ',')} repaired or removed"
        if changed := sum(old[name] != new[name] for name in old.keys() & new.keys()):
            yield f"{counted(changed, 'reject', ',')} changed and rejected again"


def _recipe_changes(before: Recipe, after: Recipe) -> Iterator[str]:
    old, new = _facts(before), _facts(after)
    for name in old | new:
        if old.get(name) != new.get(name):
            yield f"{name} {old.get(name, 'unset')} → {new.get(name, 'unset')}"


def _facts(recipe: Recipe) -> dict[str, object]:
    others = recipe.model_dump(include={"code_version", "precision", "path", "device"}, exclude_none=True)
    return {"weights": recipe.checkpoint and recipe.checkpoint[:8], **recipe.preprocessing, **others}


def _source_changes(table: Table, before: Manifest, after: Manifest) -> Iterator[str]:
    changes = compare(table, before, after)
    for how in ("added", "changed", "renamed", "dropped"):
        if count := getattr(changes, how):
            yield f"{counted(count, 'source', ',')} {how}"
    if changes.edited:
        yield f"the text or columns of {counted(changes.edited, 'source', ',')} edited"
