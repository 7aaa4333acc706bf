"""Turn the rows of a manifest or a shard into sources, and find the files that they name."""

import errno
import os
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from mtk_assets.core.digests import READERS, Fault
from mtk_assets.core.files import File, file_at, is_url, parent
from mtk_assets.errors import InputError
from mtk_assets.sources.inputs import name_under
from mtk_assets.sources.join import Manifest, Media, take_channel
from mtk_assets.sources.layouts.fields import locations
from mtk_assets.sources.listing import list_folder
from mtk_assets.sources.names import TARS, spelled, with_span
from mtk_assets.sources.source import Modality, ReadOptions, Row, Source
from mtk_assets.sources.texts import add_text, doubt_text

TRIED_ROWS = 20  # rows that are looked up to find the folder that a manifest's paths start from

Found = dict[str, tuple[str, File | Fault]]  # by the path as written: where the file is, or was first looked for


def sources_of_rows(
    file: File, rows: list[Row], base: str, modality: Modality, options: ReadOptions, paths_from: str | None = None
) -> Iterator[Source]:
    """A source for each row of `file`. `paths_from` is where a manifest's paths start, and is None for a shard.

    A manifest's sources are named by their files' paths under `base`. A shard's are named like SHARD/MEMBER.
    """
    name, found = name_under(base, file.location), _find_files(file, rows, paths_from or file.folder, modality)
    for row in rows:
        if row.member:
            source = Source(f"{name}/{row.name}", f"{file.location}/{row.name}", (file,), member=row.member)
        elif row.fault:
            own = f"{name}:{row.line}" if row.line is not None else f"{name}/{row.name}" if row.name else name
            source = Source(own, file.location, error=InputError(file.location, row.fault))
        else:
            location, media = found[row.paths[0]]
            own = with_span(name_under(base, location) if paths_from else f"{name}/{row.line}", row.span)
            source = Source(own, location, span=row.span)
            source.files, source.error = ((media,), None) if isinstance(media, File) else ((), media)
            take_channel(source, row, modality)
        if row.line is not None:
            source.origin, source.entry = f"{name} {row.name}", f"{name}:{row.line}"
        add_text(source, row, options.text_column, source.origin or source.location)
        if row.doubt and not source.error:
            doubt_text(source, row.doubt, options)
        yield source


def _find_files(file: File, rows: list[Row], folder: str, modality: Modality) -> Found:
    """Look for the rows' files from the manifest's folder, then the working folder, then the two folders above.

    The first that has any of them is used for all. If none has, the paths are matched as keys, as in a folder.
    """
    wanted = list({row.paths[0]: row for row in rows if row.paths and not row.fault}.values())
    if _has_any(found := _look(wanted, folder)) or not wanted or folder.startswith("http"):
        return found
    bases = [os.getcwd(), parent(folder), parent(parent(folder))] if not is_url(folder) else []
    for base in bases:
        if _has_any(_look(wanted[:: len(wanted) // TRIED_ROWS + 1], base)):
            return _look(wanted, base)
    listed = list_folder(folder, modality)
    files = {source.location: source.files[0] for source in listed.sources if not source.is_folder}
    matches = Media(folder, files).match(Manifest(file.name, f"{folder}/{file.name}", wanted))
    if not matches and (tars := [name for name in listed.others if name.lower().endswith(TARS)]):
        cause = f"names no file that is there, such as {wanted[0].written}."
        raise InputError(file.location, f"{cause} If its media are in {min(tars)} and the like, give the folder.")
    for row, (place, *others) in matches:
        unclear = others and InputError(place, f"names {row.written}, which fits both {place} and {others[0]}.")
        found[row.paths[0]] = place, unclear or files[place]
    return found


def _has_any(found: Found) -> bool:
    return any(not isinstance(file, InputError) for _, file in found.values())


def _look(rows: list[Row], base: str) -> Found:
    def find(row: Row) -> tuple[str, File | Fault]:
        places, refused = locations(row, base), None
        # An accented letter may be one character in the manifest and two on the disk, or the reverse.
        for place in dict.fromkeys([*places, *(unicodedata.normalize(f, p) for p in places for f in ("NFC", "NFD"))]):
            try:
                return place, file_at(place)
            except InputError as error:
                return place, error
            except OSError as error:
                if error.errno == errno.EACCES and is_url(place):  # S3 also answers 403 for a missing file.
                    refused = refused or (place, error)
                elif error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                    return place, error
        return refused or (places[0], InputError(places[0], f"no such file: {spelled(places[0])}."))

    paths = [row.paths[0] for row in rows]
    if not is_url(base) and not any(map(is_url, paths)):
        return dict(zip(paths, map(find, rows), strict=True))
    with ThreadPoolExecutor(2 * READERS) as pool:  # a request is mostly waiting
        return dict(zip(paths, pool.map(find, rows), strict=True))
