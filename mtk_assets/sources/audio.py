"""A source's audio, as a decoder process sends it."""

from collections.abc import Iterator

from mtk_assets.media.audio import read_channels
from mtk_assets.media.blocks import AudioBlock, one_channel
from mtk_assets.media.limits import Limits
from mtk_assets.sources.segments import audio_segment
from mtk_assets.sources.source import Source


def source_audio(source: Source, limits: Limits) -> Iterator[AudioBlock]:
    blocks = audio_segment(source, source.span, limits) if source.span else read_channels(source.paths[0], limits)
    return one_channel(blocks, source.channel or 0, source.location)


def channel_count(source: Source, limits: Limits) -> Iterator[int]:
    yield next(read_channels(source.paths[0], limits)).samples.shape[1]
