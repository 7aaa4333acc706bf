"""Folders of id files: the one that a reference-ids asset writes, or a port's."""

import json
from pathlib import Path, PurePosixPath

from mtk_assets.errors import InputError, brief
from mtk_assets.pipeline.reference_ids import INDEX
from mtk_assets.tables.format import Recipe

SUFFIXES = (".json", ".npy", ".txt", ".csv")


class IdFolder:
    def __init__(self, root: Path) -> None:
        self.label, self.recipe = str(root), reference_recipe(root)
        root = root / "ids" if self.recipe and (root / INDEX).is_file() else root
        self.sources: dict[str, list[Path]] = {}  # by the source's name, with or without its suffix
        for file in sorted(root.rglob("*")):
            name = file.relative_to(root)
            if file.suffix.lower() in SUFFIXES and not any(part[0] == "." for part in name.parts) and file.is_file():
                self.sources.setdefault(name.with_suffix("").as_posix(), []).append(file)

    def file(self, source: str) -> Path:
        first, *others = self.sources[source]
        if others:
            raise InputError(first, f"and {others[0].name} both hold the ids of {source}. Remove one.")
        return first


def reference_recipe(path: Path) -> Recipe | None:
    """The recipe of the reference-ids folder that `path` is, or lies in. A port may have an index of its own."""
    path = path.absolute()
    above_ids = [folder.parent for folder in (path, *path.parents) if folder.name == "ids"]
    for index in (folder / INDEX for folder in (path, *above_ids)):
        if index.is_file() and index.with_name("ids").is_dir():
            try:
                fields = json.loads(index.read_bytes())
            except (ValueError, RecursionError):
                continue
            if not (isinstance(fields, dict) and fields.keys() >= {"recipe", "sources", "digest"}):
                continue
            try:
                return Recipe.model_validate(fields["recipe"])
            except ValueError as error:
                raise InputError(index, f"is not the index of a folder of reference ids ({brief(error)}).") from None
    return None


def pair_names(ours: list[str], theirs: list[str]) -> dict[str, str]:
    """Equal names pair, and then talk.wav with talk, if no other source could be meant."""
    pairs = {name: name for name in set(ours) & set(theirs)}
    for names, others, flipped in ((ours, set(theirs), False), (theirs, set(ours), True)):
        stems: dict[str, list[str]] = {}
        for name in set(names) - others:
            stems.setdefault(name.removesuffix(PurePosixPath(name).suffix), []).append(name)
        for stem, (name, *rivals) in stems.items():
            if stem in others and stem not in pairs and not rivals:
                pairs |= {stem: name} if flipped else {name: stem}
    return dict(sorted(pairs.items()))
