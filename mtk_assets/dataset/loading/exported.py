"""Read an export's samples by their places, without Energon, and find those that are too long for a row."""

import math
import os
import tarfile
from collections.abc import Callable, Collection
from itertools import takewhile
from pathlib import Path

import numpy as np

from mtk_assets.dataset.format import Info, Window, read_info, split_of
from mtk_assets.dataset.settings import Format
from mtk_assets.dataset.versions import hold_version
from mtk_assets.errors import InputError, brief

OFFSET = np.dtype(np.uint64)  # in a shard's index, of each sample and of the end
MEASURED_SAMPLES = 10_000  # no further shard is measured after this many, so that any dataset opens in seconds
LONGEST_FRAME = 0.08  # seconds, by which a sample may outlast its recording


def open_export(path: str | Path, format: Format, reader: object) -> tuple[Path, Info]:
    """The version that `path` leads to now, and its description. `mtk gc` spares it while `reader` lives."""
    folder = Path(os.path.realpath(os.path.expanduser(path)))
    hold_version(folder, reader)
    info = read_info(folder)
    if info.format != format:
        raise InputError(path, f"was exported as {info.format}, but this needs an export with --format {format}.")
    return folder, info


def shards_of(path: str | Path, info: Info, split: str) -> list[str]:
    """The names of a split's shards. An empty split is an error."""
    if split not in info.samples:
        raise InputError(path, f"has no split called {split!r}. It has {', '.join(info.samples)}.")
    if not info.samples[split]:
        advice = " Export it with a larger --val-share, or train without evaluation." if split == "val" else ""
        raise InputError(path, f"has no samples in its {split} split.{advice}")
    return [name for name in info.shards if split_of(name) == split]


def read_window(shard: Path, place: int) -> Window:
    """One sample of an Energon shard. Media that is stored with it is not read."""
    try:
        start, stop = np.fromfile(f"{shard}.idx", OFFSET, count=2, offset=place * OFFSET.itemsize).tolist()
        with shard.open("rb") as file:
            file.seek(start)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                parts = {
                    member.name.partition(".")[2]: part.read()
                    for member in takewhile(lambda member: member.offset < stop, tar)
                    if member.name.endswith((".json", ".npy")) and (part := tar.extractfile(member))
                }
        return Window.from_parts(parts)
    except (OSError, tarfile.TarError, ValueError, KeyError, EOFError) as error:
        raise InputError(shard, f"sample {place} cannot be read: {brief(error)}. Export again.") from None


def require_fit(
    exports: dict[Path, Info], splits: Collection[str], seq_length: int, needed: Callable[[Window], int]
) -> None:
    """Raise if a sample is too long for a row. `needed` gives the tokens of a sample that must stay together.

    Only a tokenizer knows how long a text is, so samples are measured here, from the shard with the longest on.
    """
    suspects = [
        (shard.longest or 0, folder / name, shard.samples)
        for folder, info in exports.items()
        for name, shard in info.shards.items()
        if split_of(name) in splits and (shard.longest or shard.bytes) > seq_length
    ]
    too_long: list[tuple[int, Window]] = []
    measured = unmeasured_length = 0
    for longest, shard, samples in sorted(suspects, reverse=True):
        if measured >= MEASURED_SAMPLES:
            unmeasured_length = longest
            break
        windows = (read_window(shard, place) for place in range(samples))
        lengths = ((needed(window), window) for window in windows if window.length > seq_length)
        too_long += [(length, window) for length, window in lengths if length > seq_length]
        measured += samples
    if too_long:
        raise too_long_error(too_long, seq_length, unmeasured_length)


def too_long_error(samples: list[tuple[int, Window]], seq_length: int, unmeasured_length: int = 0) -> InputError:
    """The error for samples that do not fit, given as (length, window). It names the longest, and the ways out."""
    length, window = max(samples, key=lambda sample: sample[0])
    room = seq_length - max(length - window.media_length for length, window in samples)
    ways_out = [f"Raise seq_length to {max(length, unmeasured_length)}."]
    if room > 0 and not any(window.chunk_starts for _, window in samples):
        shortest = min(window.end - window.start for _, window in samples)
        ways_out.append(f'Or leave out the long recordings: export with --where "{shorter_than(shortest)}".')
    if room > 0:
        ways_out.append(f"An export with --max-tokens {room} cuts captioned videos and subtitled recordings to fit.")
    fault = f"has a sample of {length} tokens, but seq_length is {seq_length}"
    return InputError(window.source, f"{fault}, and a cut would part its text from its media. {' '.join(ways_out)}")


def shorter_than(duration: float) -> str:
    """The condition that leaves out every recording whose sample lasts this long or longer."""
    return f"seconds <= {math.floor((duration - LONGEST_FRAME) * 100) / 100:g}"
