"""How a version of a table differs from the one before. Only the partitions that differ are read."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mtk_assets.core.wording import counted
from mtk_assets.errors import InputError
from mtk_assets.tables.format import Manifest, Recipe
from mtk_assets.tables.table import Table, database

COMPARED = ["source", "digest", "rows", "text", "columns"]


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
        renamed = count(f"{gone} INTERSECT ALL {come}")
        return Changes(
            added=count(come) - renamed,
            changed=count(f"{both} old.digest != new.digest"),
            renamed=renamed,
            dropped=count(gone) - renamed,
            edited=count(f"{both} old.digest = new.digest AND (old.text != new.text OR old.columns != new.columns)"),
            lost=count(lost),
        )
    fewer = before.with_rows - after.with_rows  # all that can be said where a list of sources is damaged
    return Changes(added=max(-fewer, 0), dropped=max(fewer, 0), lost=max(fewer, 0))


def version_before(table: Table, manifest: Manifest) -> Manifest | None:
    """None if there was none, or if it is gone or damaged."""
    with suppress(InputError):
        return table.manifest(manifest.version - 1)
    return None


def describe_changes(table: Table, before: Manifest | None, after: Manifest) -> str:
    """As in "weights 1a2b… → 3c4d…, 2 sources added, 1 more reject"."""
    if before is None:
        return f"{counted(after.rows, 'row', ',')} from {counted(after.sources, 'source', ',')}"
    changes = [*_recipe_changes(before.recipe, after.recipe), *_source_changes(table, before, after)]
    if more := after.rejected - before.rejected:
        changes.append(counted(abs(more), f"{'more' if more > 0 else 'fewer'} reject", ","))
    return ", ".join(changes) or "the same sources and recipe"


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
