"""Read Lhotse's manifests. A cut is a segment of a recording, with its supervisions: who says what, and when."""

from collections.abc import Mapping
from typing import Any

from mtk_assets.sources.layouts.fields import PATH_COLUMNS, BadRow, paths_of, seconds, span_of
from mtk_assets.sources.source import Cue, ReadOptions, Row
from mtk_assets.sources.texts import plain_name

COMPOSITE = {"MixedCut": "mixes several cuts", "PaddingCut": "is padding"}
SHARED = ("speaker", "language", "gender")  # the supervisions' fields that become columns
SAME_LENGTH = 1e-6  # seconds
EDGE = 0.1  # seconds by which a supervision may pass a cut's edge, since that is too short for a word
OVERRUN = 0.5  # seconds by which Lhotse lets a recording be shorter than its manifest says

Item = dict[str, Any]


def kind_of(values: Item) -> str | None:
    if str(values.get("type")).endswith("Cut") or ("supervisions" in values and "recording" in values):
        return "cuts"
    if {"id", "sources", "sampling_rate"} <= values.keys():
        return "recordings"
    is_supervision = {"id", "recording_id", "start", "duration"} <= values.keys()
    return "supervisions" if is_supervision and not any(plain_name(key) in PATH_COLUMNS for key in values) else None


def rows_of(name: str, line: int, item: Item, recordings: Mapping[str, Item], options: ReadOptions) -> list[Row]:
    """The row of a cut, a supervision or a recording. With --channel each, a row for each of its channels."""
    row = Row(name, line)
    try:
        cut = _as_cut(item, recordings)
        channels = _listed(cut.get("channel", 0))
        if options.channel == "each" and channels[1:]:
            return [row for one in channels for row in rows_of(name, line, cut | {"channel": one}, {}, options)]
        if len(in_file := _add_media(row, cut)) > 1 and row.channel is None and isinstance(options.channel, int):
            channels = in_file[options.channel : options.channel + 1]
        _add_supervisions(row, cut, channels if row.channel is None else channels[:1])
    except BadRow as error:
        row.fault = str(error)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        row.fault = f"is not as Lhotse writes it ({type(error).__name__}: {error})."
    return [row]


def _listed(channel: int | list[int]) -> list[int]:
    return channel if isinstance(channel, list) else [channel]


def _as_cut(item: Item, recordings: Mapping[str, Item]) -> Item:
    if (kind := kind_of(item)) == "cuts":
        return item
    if kind == "recordings":
        channels = [channel for file in item["sources"] for channel in file["channels"]]
        own = {"start": 0, "channel": channels, "recording": item, "supervisions": []}
    elif recording := recordings.get(item["recording_id"]):
        own = {"start": item["start"], "channel": item.get("channel", 0), "recording": recording}
        own["supervisions"] = [item | {"start": 0}]
    else:
        raise BadRow(f"names the recording {item['recording_id']!r:.100}, which the recordings' manifest lacks.")
    return own | {"id": item["id"], "duration": item["duration"]}


def _add_media(row: Row, cut: Item) -> list[int]:
    """Set the row's path, channel and span, and return the recording's channels that are in that file."""
    way_out = "Save its audio to a file first, with Lhotse's save_audios."
    if cut.get("type") in COMPOSITE:
        tracks = [track["cut"].get("type", track.get("type")) for track in cut.get("tracks", ())]
        raise BadRow(f"{'pads a cut' if 'PaddingCut' in tracks else COMPOSITE[cut['type']]}. {way_out}")
    if not (recording := cut.get("recording")):
        raise BadRow("has no recording.")
    if transforms := [step["name"] for step in recording.get("transforms") or () if step["name"] != "Resample"]:
        raise BadRow(f"transforms its audio ({', '.join(transforms)}). {way_out}")
    channels = _listed(cut["channel"])
    if not (files := [file for file in recording["sources"] if set(channels) & set(file["channels"])]):
        raise BadRow(f"has no file for its channel {cut['channel']}.")
    if len(files) > 1:
        raise BadRow(f"joins the channels of {len(files)} files. Make a cut of each, with Lhotse's to_mono.")
    if (file := files[0])["type"] not in ("file", "url", "shar"):
        never = ", and mtk runs none" if file["type"] == "command" else ""
        raise BadRow(f"takes its audio from a source of type {file['type']}{never}. {way_out}")
    row.paths = (str(cut["id"]),) if file["type"] == "shar" else paths_of(str(file["source"]), "source")
    if sorted(channels) != sorted(file["channels"]):  # a cut of all its file's channels leaves the choice open
        row.channel = file["channels"].index(channels[0])
    start, duration = seconds("start", cut["start"]), seconds("duration", cut["duration"])
    if start is None or duration is None:
        raise BadRow("has an empty start or duration, and a cut needs both.")
    if (start or abs(duration - recording["duration"]) > SAME_LENGTH) and (span := span_of(start, duration)):
        row.span = span._replace(overrun=OVERRUN)
    return list(file["channels"])


def _add_supervisions(row: Row, cut: Item, channels: list[int]) -> None:
    """Take the text from the supervisions inside the cut and on its channel, and the columns that they agree on.

    A cut also lists the neighbours that overlap it. If it was trimmed to one supervision, they are only cross-talk.
    """
    inside, sliced, is_trimmed = [], [], False
    for each in sorted(cut.get("supervisions", ()), key=lambda each: each["start"]):
        start, end, length = each["start"], each["start"] + each["duration"], cut["duration"]
        overlap = min(end, length) - max(start, 0)
        if not set(_listed(each.get("channel", channels))) & set(channels) or overlap <= 0:
            continue
        if start >= -EDGE and end <= length + EDGE and overlap > each["duration"] / 2:
            inside.append(each)
            is_trimmed |= start <= EDGE and end >= length - EDGE
        elif overlap > EDGE and each.get("text"):
            sliced.append(each)
    fields = [{name: each[name] for name in SHARED if name in each} | (each.get("custom") or {}) for each in inside]
    agreed = {
        name: value for own in fields[:1] for name, value in own.items() if all(f.get(name) == value for f in fields)
    }
    spoken = [each for each in inside if each.get("text")]
    text = " ".join(each["text"].strip() for each in spoken)
    row.columns = (cut.get("custom") or {}) | agreed | {"id": cut["id"], "duration": cut["duration"], "text": text}
    if len(spoken) > 1:
        row.subtitles[""] = [_cue(cut["start"], each) for each in spoken]
    if sliced and not is_trimmed:
        row.doubt = (
            f"slices through the supervision {sliced[0].get('id')!r:.100}, so it has no reliable text. "
            "Cut with Lhotse's trim_to_supervisions."
        )


def _cue(offset: float, supervision: dict[str, Any]) -> Cue:
    """A supervision in the file's time. It is rounded like the cut's span, so that it cannot start before it."""
    start, end = max(supervision["start"], 0), supervision["start"] + supervision["duration"]
    return Cue(round(offset + start, 9), offset + end, supervision["text"].strip())
