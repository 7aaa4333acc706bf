"""Read Lhotse's cuts. A cut is a segment of one channel of a recording, with its supervisions."""

from typing import Any

from mtk_assets.sources.layouts.fields import BadRow, paths_of, seconds, span_of
from mtk_assets.sources.source import Cue, Row

COMPOSITE = {"MixedCut": "mixes several cuts", "PaddingCut": "is padding"}
SHARED = ("speaker", "language", "gender")  # of supervisions
SAME_LENGTH = 1e-6  # seconds


def is_cut(values: dict[str, Any]) -> bool:
    return str(values.get("type")).endswith("Cut") or ("supervisions" in values and "recording" in values)


def cut_row(name: str, line: int, cut: dict[str, Any]) -> Row:
    row = Row(name, line)
    try:
        _add_media(row, cut)
        _add_supervisions(row, cut)
    except BadRow as error:
        row.fault = str(error)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        row.fault = f"is not a cut as Lhotse writes it ({type(error).__name__}: {error})."
    return row


def _add_media(row: Row, cut: dict[str, Any]) -> None:
    way_out = "Save its audio to a file first, with Lhotse's save_audios."
    if cut.get("type") in COMPOSITE:
        tracks = [track["cut"].get("type", track.get("type")) for track in cut.get("tracks", ())]
        raise BadRow(f"{'pads a cut' if 'PaddingCut' in tracks else COMPOSITE[cut['type']]}. {way_out}")
    if not (recording := cut.get("recording")):
        raise BadRow("has no recording.")
    if transforms := recording.get("transforms"):
        raise BadRow(f"transforms its audio ({', '.join(step['name'] for step in transforms)}). {way_out}")
    channels = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
    if not (files := [file for file in recording["sources"] if set(channels) & set(file["channels"])]):
        raise BadRow(f"has no file for its channel {cut['channel']}.")
    if len(files) > 1:
        raise BadRow(f"joins the channels of {len(files)} files. Make a cut of each, with Lhotse's to_mono.")
    if (file := files[0])["type"] not in ("file", "url"):
        never = ", and mtk runs none" if file["type"] == "command" else ""
        raise BadRow(f"takes its audio from a source of type {file['type']}{never}. {way_out}")
    row.paths = paths_of(str(file["source"]), "source")
    if sorted(channels) != sorted(file["channels"]):  # a cut of all its file's channels leaves the choice open
        row.channel = file["channels"].index(channels[0])
    start, duration = seconds("start", cut["start"]), seconds("duration", cut["duration"])
    if start is None or duration is None:
        raise BadRow("has an empty start or duration, and a cut needs both.")
    if start or abs(duration - recording["duration"]) > SAME_LENGTH:
        row.span = span_of(start, duration)


def _add_supervisions(row: Row, cut: dict[str, Any]) -> None:
    """A column that its supervisions do not agree on is left empty."""
    supervisions = sorted(cut.get("supervisions", ()), key=lambda each: each["start"])
    fields = [{name: each[name] for name in SHARED if name in each} | each.get("custom", {}) for each in supervisions]
    agreed = {
        name: value for own in fields[:1] for name, value in own.items() if all(f.get(name) == value for f in fields)
    }
    spoken = [each for each in supervisions if each.get("text")]
    text = " ".join(each["text"].strip() for each in spoken)
    row.columns = cut.get("custom", {}) | agreed | {"id": cut["id"], "duration": cut["duration"], "text": text}
    if len(spoken) > 1:
        row.subtitles[""] = [_cue(cut["start"], each) for each in spoken]


def _cue(offset: float, supervision: dict[str, Any]) -> Cue:
    """On the file's clock. It is rounded as the cut's span is, so that the first does not start before that."""
    start, end = max(supervision["start"], 0), supervision["start"] + supervision["duration"]
    return Cue(round(offset + start, 9), offset + end, supervision["text"].strip())
