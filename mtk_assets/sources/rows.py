"""Turn the rows of a manifest or a shard into sources, and find the files that they name."""

import errno
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from mtk_assets.core.digests import READERS, Fault
from mtk_assets.core.files import File, file_at, is_url
from mtk_assets.errors import InputError
from mtk_assets.sources.inputs import name_under
from mtk_assets.sources.layouts.fields import locations
from mtk_assets.sources.names import spelled, with_channel, with_span
from mtk_assets.sources.source import Modality, Row, Source
from mtk_assets.sources.texts import add_text


def sources_of_rows(
    file: File, rows: list[Row], base: str, modality: Modality, text_column: str | None, paths_from: str | None = None
) -> Iterator[Source]:
    """Names start from `base`. A manifest's relative paths start from `paths_from`, which a shard does not have.

    A manifest's sources are named for their files. A shard's are named under the shard, so no two shards share one.
    """
    name, found = name_under(base, file.location), _find_files(rows, paths_from or file.folder)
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
            if row.channel is not None and modality == "audio":
                source.channel = row.channel
                # A column that names the first channel is common in manifests of mono files, and adds nothing.
                if row.channel != "mix" and (row.channel or "channel" not in row.columns):
                    source.name = with_channel(own, row.channel)
        if row.line is not None:
            source.origin, source.entry = f"{name} {row.name}", f"{name}:{row.line}"
        add_text(source, row, text_column, source.origin or source.location)
        yield source


def _find_files(rows: list[Row], base: str) -> dict[str, tuple[str, File | Fault]]:
    """By the path as written: where the file is, or where it was first looked for."""

    def find(row: Row) -> tuple[str, File | Fault]:
        places, refused = locations(row, base), None
        # A name's accents may be composed in the manifest and apart on the disk, or the reverse.
        for place in dict.fromkeys([*places, *(unicodedata.normalize(f, p) for p in places for f in ("NFC", "NFD"))]):
            try:
                return place, file_at(place)
            except InputError as error:
                return place, error
            except OSError as error:
                if error.errno == errno.EACCES and is_url(place):  # which S3 also answers for what it does not have
                    refused = refused or (place, error)
                elif error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                    return place, error
        return refused or (places[0], InputError(places[0], f"no such file: {spelled(places[0])}."))

    wanted = {row.paths[0]: row for row in rows if row.paths and not row.fault}
    if not is_url(base) and not any(map(is_url, wanted)):
        return {path: find(row) for path, row in wanted.items()}
    with ThreadPoolExecutor(2 * READERS) as pool:  # a request is mostly waiting
        return dict(zip(wanted, pool.map(find, wanted.values()), strict=True))
