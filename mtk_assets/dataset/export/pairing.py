"""Decide which sources make one clip. Each digest is used once."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from mtk_assets.dataset.export.tokens import Tokens
from mtk_assets.dataset.spelling import Stream
from mtk_assets.errors import InputError
from mtk_assets.media.container import open_container
from mtk_assets.sources.texts import without_suffix

Holders = Mapping[str, Mapping[Stream, list[Tokens]]]  # for each digest and stream, the tables that have it


@dataclass
class Pairing:
    digests: dict[Stream, str]  # the video streams come first
    media: str  # the lead's digest, whichever channel it is of
    separate_audio: Stream | None = None  # a stream of the audio file that joined a video by its name
    across_folders: bool = False


def pair(holders: Holders, by_name: bool) -> list[Pairing]:
    """A video takes its own audio track. If it has none, it takes an audio file of its name."""
    pairings = _by_content(holders)
    kinds = [{holders[digest][stream][0].is_video for stream, digest in each.digests.items()} for each in pairings]
    silent = [each for each, is_video in zip(pairings, kinds, strict=True) if is_video == {True}]
    if not (by_name and silent):
        return pairings
    with_video = {each.media for each, is_video in zip(pairings, kinds, strict=True) if True in is_video}
    free = {_lead(each): each for each in pairings if each.media not in with_video}
    by_stem = defaultdict(list)
    for digest in sorted(free):
        for stem in _stems(holders, digest):
            by_stem[stem].append(digest)
    taken = set()
    for video in sorted(silent, key=_lead):
        stems = _stems(holders, _lead(video))
        stem, audio = next(((s, d) for s in stems for d in by_stem.get(s, ()) if d not in taken), ((False, ""), ""))
        if audio and not _has_audio(holders, _lead(video), if_unknown=not stem[0]):
            taken.add(audio)
            video.digests |= free[audio].digests
            video.separate_audio, video.across_folders = next(iter(free[audio].digests)), not stem[0]
    return [each for each in pairings if _lead(each) not in taken]


def _by_content(holders: Holders) -> list[Pairing]:
    """The streams of one file are one clip, even where they took different channels. Further channels stand alone."""

    def order(digest: str) -> tuple[bool, str]:
        tokens = _first_table(holders, digest)
        return not tokens.is_video, tokens.names[digest][0]

    by_media: dict[str, list[Pairing]] = defaultdict(list)
    for digest in sorted(holders, key=order):
        tokens, digests = _first_table(holders, digest), dict.fromkeys(holders[digest], digest)
        media = tokens.records[tokens.names[digest][0]].media or digest
        if clip := next((each for each in by_media[media] if each.digests.keys().isdisjoint(digests)), None):
            clip.digests |= digests
        else:
            by_media[media].append(Pairing(digests, media))
    return [each for clips in by_media.values() for each in clips]


def _lead(pairing: Pairing) -> str:
    return next(iter(pairing.digests.values()))


def _first_table(holders: Holders, digest: str) -> Tokens:
    return next(iter(holders[digest].values()))[0]


def _stems(holders: Holders, digest: str) -> list[tuple[bool, str]]:
    """Its names without their suffixes: first as places on the disk (True), then as under each table's own folder."""
    named = [(t, name) for tables in holders[digest].values() for t in tables for name in t.names[digest]]
    whole = [(tokens, name) for tokens, name in named if not tokens.is_part(name)]
    return [(True, without_suffix(t.place(n))) for t, n in whole] + [(False, without_suffix(n)) for _, n in whole]


def _has_audio(holders: Holders, digest: str, if_unknown: bool) -> bool:
    """It is unknown for a video that can no longer be opened."""
    tokens = _first_table(holders, digest)
    try:
        with tokens.sources.open(tokens.names[digest][0]) as paths, open_container(paths[0]) as container:
            return bool(container.streams.audio)
    except InputError:
        return if_unknown
