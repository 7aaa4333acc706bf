import csv
import io
import json
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtk_assets.errors import InputError
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.source import Cue, ReadOptions
from tests.support.clips import write_wav
from tests.support.layouts import put, scanned
from tests.support.weights import GOLDENS

EXPECTED = {"a.wav": "well, he said; no", "sub/é.wav": 'two\nlines and "quotes"', "c.wav": "NA"}


def as_csv(rows, header=("file_name", "text"), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


CLEAN = as_csv(EXPECTED.items())
JSONL = "".join(json.dumps({"file_name": name, "text": text}) + "\n" for name, text in EXPECTED.items())
SAVED = {
    "clean.csv": CLEAN,
    "semicolons.csv": as_csv(EXPECTED.items(), delimiter=";"),
    "tabs.csv": as_csv(EXPECTED.items(), delimiter="\t"),
    "pipes.csv": as_csv(EXPECTED.items(), delimiter="|"),
    "all quoted.csv": as_csv(EXPECTED.items(), delimiter=";", quoting=csv.QUOTE_ALL),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows.csv": "\n" + CLEAN.replace("c.wav", ",\n\n  \nc.wav") + ",,\n",
    "capitals.csv": as_csv(EXPECTED.items(), header=(" File Name", "TRANSCRIPTION ")),
    "title.csv": 'sep=;\nMy "corpus\n\n' + as_csv(EXPECTED.items(), delimiter=";"),
    "other columns.csv": as_csv([(1, t, n, "") for n, t in EXPECTED.items()], ("", "caption", "file_name", "")),
    "backslashes.csv": CLEAN.replace("sub/", ".\\sub\\"),
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "twice.csv": CLEAN + CLEAN,
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"'),
}


def listed(*names, column=None):
    """The sources of the working folder, and the warnings. A fault in a text is raised, as by an export."""
    for name in names:
        put(name, "")
    corpus = Corpus(".", "audio", ReadOptions(text_column=column))
    scans = [partition.scan() for partition in corpus.partitions()]
    corpus.findings.warnings += [warning for scan in scans for warning in scan.warnings]
    sources = [source for scan in scans for source in scan.sources]
    for fault in [*corpus.findings.faults, *filter(None, (source.text_fault for source in sources))]:
        raise fault
    return sources, list(dict.fromkeys(corpus.findings.warnings))


def texts_of(*names, column=None):
    return {source.name: source.text for source in listed(*names, column=column)[0]}


def text_of(column=None):
    return texts_of("a.wav", column=column)["a.wav"]


def write(folder, name, text):
    (folder / f"metadata.{name.rpartition('.')[2]}").write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize("name", SAVED)
def test_metadata_gives_the_same_text_however_it_was_saved(tmp_path, name):
    write(tmp_path, name, SAVED[name])

    assert texts_of(*EXPECTED) == EXPECTED


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.sampled_from('ab é,;|\t"\n\\\u2028'), max_size=12), st.sampled_from(",;\t|"))
def test_any_text_that_a_csv_writer_saves_comes_back(tmp_path, text, separator):
    write(tmp_path, "csv", as_csv([("a.wav", text)], delimiter=separator))

    assert text_of() == text.strip()


def test_a_sidecar_wins_and_then_the_nearest_metadata(tmp_path):
    (tmp_path / "sub").mkdir()
    write(tmp_path, "csv", as_csv([(f"sub/{name}.wav", "far") for name in ("a.v1", "b", "c", "gone")]))
    write(tmp_path / "sub", "csv", as_csv([("a.v1.wav", "near"), ("b.wav", "near")]))
    (tmp_path / "sub/a.v1.txt").write_bytes(b"\xef\xbb\xbfside\r\ncar\r\n")
    (tmp_path / "sub/b.txt").write_text("\n")  # an empty one hides nothing
    for name in "cd":
        put(f"sub/{name}.json", '{"text": "json"}')

    found = texts_of(*(f"sub/{name}.wav" for name in ("a.v1", "b", "c", "d", "e")))

    assert list(found.values()) == ["side\ncar", "near", "far", "json", ""]


@pytest.mark.parametrize("content", ["", "file_name,text\n", "file_name,text\na.wav,\n"])
def test_metadata_with_no_text_gets_a_warning(tmp_path, content):
    write(tmp_path, "csv", content)

    assert listed("a.wav")[1] == [f"{tmp_path}/metadata.csv holds no text."]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda file: file.write_bytes(b"x" * 100_001), "over the limit"),
        (lambda file: file.write_text("é", encoding="cp1252"), "is not UTF-8"),
        (lambda file: file.write_text("plain", encoding="utf-16-le"), "is not UTF-8"),
        (lambda file: file.symlink_to("not fetched"), "link to nothing"),
    ],
)
def test_a_sidecar_that_cannot_be_read_is_not_taken_for_none(tmp_path, make, cause):
    make(tmp_path / "a.txt")
    put("a.vtt", "broken too"), put("a.json", '{"text": "x", "caption": "y"}')

    with pytest.raises(InputError, match=cause):
        text_of()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", "{", "a.json: is not JSON"),
        ("a.json", '{"step": 1}\n{"step": 2}\n', "a.json: is not JSON"),
        ("a.json", '{"caption": {"font": 3}}', "a.json: has a caption that is not text"),
    ],
)
def test_bad_json_beside_a_file_is_only_a_warning(name, content, cause):
    put(name, content)

    (source,), (warning,) = listed("a.wav")

    assert source.text == ""
    assert cause in warning


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,Raw Words,score\na.wav,1.50,2.50\n"),
        ("metadata.jsonl", '{"file_name": "a.wav", "Raw Words": 1.50, "score": 2.50}'),
        ("a.json", '{"Raw Words": 1.50, "score": 2.50}'),
    ],
)
def test_a_named_column_of_numbers_stays_as_it_was_written(name, content):
    put(name, content)

    (source,), _ = listed("a.wav", column="raw words")

    assert (source.text, source.columns["score"]) == ("1.50", 2.5)


@pytest.mark.parametrize(("name", "content"), [("old.srt", "0:0:1 --> 0:0:2\nwords"), ("normalized.txt", "words")])
def test_a_sidecar_with_a_source_of_its_own_goes_to_no_other(name, content):
    put(f"a.{name}", content)
    own = f"a.{name.partition('.')[0]}.mp4"

    assert texts_of("a.mp4") == {"a.mp4": "words"}
    assert texts_of(own) == {"a.mp4": "", own: "words"}


def test_the_column_can_be_named(tmp_path):
    write(tmp_path, "csv", "file_name,text,Raw Words\na.wav,one,1\n")

    assert text_of("raw words") == "1"


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        ("csv", "a.wav,hello\n", "no header row with a file_name"),
        ("csv", "file_name,label\na.wav,cat\n", "Choose one of label with --text-column"),
        ("csv", "file_name,text,caption\na.wav,x,y\n", "several columns"),
        ("csv", "file_name,text,Text\na.wav,x,y\n", "two columns named text"),
        ("csv", "file_name,text,\nb.wav,x\na.wav,well, no\n", "line 3 has more cells"),
        ("csv", 'file_name,text\na.wav,"open\nb.wav,x\nc.wav,"x, y"\n', "line 2 is not valid CSV"),
        ("csv", "file_name,text\n,x\n", "line 2 has no file_name"),
        ("csv", "file_name,text\na.wav,é\n".encode("cp1252"), "is not UTF-8"),
        ("jsonl", '{"file_name": "a.wav", "text": "x"}\n{"file', "line 2 is not JSON"),
        ("jsonl", '{"file_name": "a.wav", "text": "a\\u0000b"}', "has a NUL character in its text"),
        ("jsonl", "[1]", "line 1 is not a JSON object"),
        ("jsonl", '{"file_name": "a.wav", "text": ["x"]}', "is not text"),
        ("jsonl", '{"file_name": "a.wav", "text": "\\ud800"}', "is not text"),
        pytest.param("jsonl", json.dumps({"file_name": "a.wav", "text": "x" * 100_001}), "over the limit", id="long"),
    ],
)
def test_unclear_metadata_is_refused_by_name_and_line(tmp_path, kind, content, cause):
    write(tmp_path, kind, content)

    with pytest.raises(InputError, match=rf"metadata\.{kind}: .*{cause}"):
        text_of()


@pytest.mark.parametrize("separator", ["\t", ",", "|"])
def test_a_quotation_over_rows_leaves_each_its_own_text(separator):
    put("metadata.csv", (GOLDENS / "ordinary/unquoted_metadata.csv").read_text().replace("\t", separator))

    found = texts_of("1.wav", "2.wav", "3.wav", "4.wav")

    assert list(found.values()) == [
        '"Wait for me by the gate.',
        "The kettle is on.",
        'I will not be long."',
        "Rain again.",
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Metadata.CSV", "file_name,text\né.wav,1.50\n"),
        ("metadata.tsv", "file_name\ttext\né.wav\t1.50\n"),
        ("metadata.jsonl", '{"file_name": "é.wav", "text": 1.50}'),
        ("é.wav.txt", "1.50"),
        (unicodedata.normalize("NFD", "é.txt"), "1.50"),
    ],
)
def test_a_text_is_found_under_its_other_names(name, content):
    put(name, content)

    assert texts_of("é.wav") == {"é.wav": "1.50"}


def test_texts_that_would_be_lost_are_warned_of(run, caplog):
    write_wav("a.wav", 0.1), write_wav("b.wav", 0.1)
    with pytest.raises(InputError, match=r"--text-column: no source of .* has a text under words"):
        run(".", ".out", text_column="words")
    run(".", ".out", text_column="words", allow_missing_text=True)
    put("metadata.jsonl", '{"file_name": "a.wav", "text": "x"}\n{"file_name": "b.wav", "txet": "y"}')
    assert "1 of 2 rows have no text key, such as line 2" in listed()[1][0]


def test_columns_of_numbers_are_numbers_and_a_lone_duration_cuts_nothing():
    put("metadata.csv", "file_name,text,duration,room,votes\na.wav,7,1.5,007,2\nb.wav,8,2,12,\n")

    first, second = listed("a.wav", "b.wav")[0]

    assert (first.span, first.text, first.record.columns) == (None, "7", {"duration": 1.5, "room": "007", "votes": 2})
    assert second.record.columns == {"duration": 2, "room": "12", "votes": None}


@pytest.mark.parametrize("missing", ["NA", "n/a", "NaN", "NULL"])
def test_a_missing_number_is_null_but_a_missing_time_or_a_word_is_not(missing):
    put("metadata.csv", f"file_name,text,score,region\na.wav,x,3.5,EU\nb.wav,y,{missing},{missing}\n")

    sources, _ = listed("a.wav", "b.wav")

    assert [(source.columns["score"], source.columns["region"]) for source in sources] == [(3.5, "EU"), (None, missing)]
    put("metadata.csv", f"file_name,text,start,end\na.wav,x,1,2\nb.wav,y,1,{missing}\n")
    assert f"has the end {missing!r}" in listed()[0][1].error.cause


def test_subtitles_go_by_language_and_to_the_segments_that_they_start_in():
    for language in ("en", "de"):
        put(f"a.{language}.srt", "".join(f"0:0:{n} --> 0:0:{n + 1}\n{language}{n}\n\n" for n in (1, 5)))

    with pytest.raises(InputError, match="Choose one of de, en"):
        text_of()
    assert text_of("de") == "de1 de5"
    put("metadata.csv", "file_name,start,end\na.wav,0,4\na.wav,4,9\n")
    sources = scanned(".", text_column="en")
    assert [source.cues for source in sources] == [(Cue(1, 2, "en1"),), (Cue(1, 2, "en5"),)]


def test_no_other_language_stands_in_for_the_chosen_one(run, caplog):
    for name in ("a.en", "b.en", "b.de"):
        put(f"{name}.srt", f"0:0:1 --> 0:0:2\n{name}\n")

    assert texts_of("a.wav", "b.wav", column="de") == {"a.wav": "", "b.wav": "b.de"}
    write_wav("a.wav", 0.1), write_wav("b.wav", 0.1)
    run(".", ".out", text_column="de")
    assert "1 of 2 sources have no text under de, such as a.wav." in caplog.messages


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"text": NaN}'),
        ("metadata.jsonl", '{"file_name": "a.wav", "text": NaN}\n'),
    ],
)
def test_a_text_that_pandas_left_empty_is_no_text(name, content):
    put(name, content)

    (source,), _ = listed("a.wav")

    assert (source.text, source.record.columns) == ("", {})


@pytest.mark.parametrize(
    "style", [{"quoting": csv.QUOTE_NONE, "quotechar": None}, {}, {"quoting": csv.QUOTE_ALL}], ids=str
)
def test_common_voice_keeps_its_quotation_marks_when_it_is_saved_again(style):
    texts = {"a.wav": '"Go," she said.', "b.wav": '"All of it."', "c.wav": "None."}
    rows = [("x", name, text) for name, text in texts.items()]
    put("metadata.tsv", as_csv(rows, ("client_id", "path", "sentence"), delimiter="\t", **style))

    assert texts_of(*texts) == texts


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0,5", "1,250", "2"], [0.5, 1.25, 2]),
        (["1,500", "1,250", "2"], ["1,500", "1,250", "2"]),
        (["0,5", "1.250", "2"], ["0,5", "1.250", "2"]),
    ],
)
def test_between_semicolons_a_comma_is_a_decimal_one_where_that_is_clear(cells, values):
    names = ["a.wav", "b.wav", "c.wav"]
    put("metadata.csv", as_csv(zip(names, "abc", cells, strict=True), ("file_name", "text", "score"), delimiter=";"))

    assert [source.columns["score"] for source in listed(*names)[0]] == values
