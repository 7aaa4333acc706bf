import json
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest

from mtk_assets.models.cosmos.ids import to_text
from mtk_assets.parity.tokens import comparison
from mtk_assets.parity.tokens.comparison import TableIds, open_ids
from mtk_assets.parity.tokens.files import read_ids
from tests.support.rounding import Rounding, draw_ids, make_table

ONE, TWO = draw_ids(250, seed=1), draw_ids(100, seed=2)
COMMAS = ",".join(map(str, TWO))


@pytest.fixture
def table():
    return make_table("a", {"one.wav": ONE, "two.wav": TWO, "copy.wav": TWO})


def changed(ids, *places):
    ids = ids.copy()
    ids[list(places)] += 1
    return ids


def test_equal_tables_pass_though_a_file_was_renamed(tokens, table):
    code, found = tokens(table, make_table("b", {"renamed.wav": ONE, "two.wav": TWO, "copy.wav": TWO}))
    assert (code, found["equal_share"], found["ids"], found["items"]) == (0, 1, 450, 3)
    assert found["stand_in"]


def test_the_share_the_worst_items_and_the_first_difference(tokens, table):
    make_table("b", {"one.wav": changed(ONE, 130, 240), "two.wav": changed(TWO, *range(9)), "copy.wav": TWO})
    code, found = tokens(table, "b", "--out", "report")
    assert (code, found["equal"], [item["item"] for item in found["worst"]]) == (1, 439, ["two.wav", "one.wav"])
    assert found["first"]["first"] == {"position": 130, "row": 1, "row_start": 2.0, "a": ONE[130], "b": ONE[130] + 1}
    assert "source file itself differs" in found["first"]["note"]
    assert json.loads(Path("report/token_comparison.json").read_text())["comparison"]["equal"] == 439
    assert tokens(table, "b", "--min-equal-share", 0.97)[0] == 0
    assert tokens(table, "b", "--min-equal-share", 0.98)[0] == 1


@pytest.mark.parametrize(
    ("sources", "key", "value"),
    [
        ({"one.wav": np.roll(ONE, 1)}, "shifted", 1),
        ({"one.wav": ONE[:-1]}, "length_mismatches", 1),
        ({}, "only_in_a", ["one.wav"]),
        ({"one.wav": ONE, "new.wav": ONE[:5]}, "only_in_b", ["new.wav"]),
    ],
)
def test_what_no_precision_explains_fails_at_any_threshold(tokens, table, sources, key, value):
    code, found = tokens(table, make_table("b", {"two.wav": TWO, "copy.wav": TWO} | sources), "--min-equal-share", 0)
    assert (code, found[key]) == (1, value)


def test_tables_and_the_report_may_be_at_urls(tokens, table, tmp_path):
    url, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    memory.put(table, f"{url}/a", recursive=True)

    code, found = tokens(f"{url}/a@1", table, "--out", f"{url}/report")

    assert (code, found["equal"], found["a"]) == (0, 450, f"{url}/a@1")
    assert memory.exists(f"{url}/report/token_comparison.html")
    assert "holds no published table" in tokens(f"{url}/absent", table)[1]


def test_two_tables_are_read_a_batch_at_a_time_and_not_once_for_each_source(tokens, monkeypatch):
    sources = {f"{n:02d}.wav": draw_ids(5, seed=n) for n in range(30)}
    make_table("a", sources)
    make_table("b", {"last.wav": sources.pop("00.wav")} | sources | {"17.wav": changed(sources["17.wav"], 2)})
    batches, read = [], TableIds.read
    monkeypatch.setattr(comparison, "BATCH_IDS", 60)
    monkeypatch.setattr(
        TableIds, "read", lambda self, *args: batches.append(dict(read(self, *args))) or batches[-1].items()
    )

    code, found = tokens("a", "b")

    assert (code, found["items"], found["equal"], found["first"]["item"]) == (1, 30, 149, "17.wav")
    assert list(map(len, batches)) == [12, 12, 12, 12, 6, 6]


def test_two_versions_of_one_table(tokens, table):
    make_table(table, {}, Rounding(offset=1, version=2))
    code, found = tokens("a@1", "a")
    assert (code, found["equal"], found["recipe_changes"]) == (1, 0, {"code_version": [1, 2]})


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"count": 100, "ids": TWO.tolist()}),
        "\ufeff" + json.dumps({"ids": TWO.tolist()}, indent=2).replace("\n", "\r\n"),
        str(TWO.astype(float).tolist()),
        COMMAS,
        f"100 cosmos tokens:\r\n{COMMAS}\r\nSaved: out.txt\r\n",
        f"{to_text(TWO[:50])}\n{to_text(TWO[50:])}",
        json.dumps({"tokens": [TWO.tolist()]}),
        json.dumps({"ids": TWO.tolist(), "tokens": [f"<|audio_{one}|>" for one in TWO]}),
        json.dumps({"ids": TWO.tolist(), "grid": [5, 5]}),
        ",\n".join(",".join(map(str, part)) for part in np.array_split(TWO, 7)) + ",,\n,,\n",
        json.dumps([TWO[:70].tolist(), TWO[70:].tolist()]),
        json.dumps(TWO.reshape(1, 2, 5, 10).tolist()),
        "".join(f"<|audio_{one}|>" for one in TWO),
        "<|begin_of_audio|> " + " ".join(f"<|audio_{one}|>" for one in TWO) + " <|end_of_audio|>\n",
        "<mimi>" + "".join(f"<mimi_{one + 2048 * (n % 4)}>" for n, one in enumerate(TWO)) + "</mimi>",
    ],
    ids="json windows list commas stdout chunks tokens both grid wrapped ragged nested speech marked mimi".split(),
)
def test_a_file_of_ids_against_a_source(tokens, table, text):
    Path("ids").write_bytes(text.encode())
    assert tokens("ids", table, "--source", "two.wav")[0] == 0
    assert tokens(table, "ids", "--source", "one.wav")[0] == 1


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, TWO[None].astype(">i2")),
        lambda file: np.save(file, np.asfortranarray(TWO.reshape(25, 4).astype(np.float32))),
        lambda file: np.savetxt(file, TWO),
        lambda file: np.savetxt(file, TWO.reshape(25, 4), fmt="%d", delimiter=",", header="a port's ids"),
    ],
)
def test_what_numpy_saves(tokens, table, save):
    save("ids.npy")
    assert tokens("ids.npy", table, "--source", "two.wav")[0] == 0


@pytest.mark.parametrize("index", ['{"files": []}', '{"recipe": "fast"}', "[]", "a.json"])
def test_a_ports_own_index_is_ignored(tokens, table, index):
    Path("port/ids").mkdir(parents=True)
    Path("port/index.json").write_text(index)
    Path("port/ids/a.json").write_text(str(TWO.tolist()))
    assert tokens("port/ids/a.json", table, "--source", "two.wav")[0] == 0


def test_a_row_is_picked_from_a_file_of_the_whole(tokens, table):
    whole = draw_ids(1600)
    for name, ids in {"whole": whole, "first": whole[:750], "last": whole[1500:], "one": ONE}.items():
        np.save(name, ids)
    assert tokens("first.npy", "whole.npy")[0] == 1
    assert tokens("first.npy", "whole.npy", "--row", 0)[1]["equal"] == 750
    assert tokens("whole.npy", "last.npy", "--row", 2)[0] == 0
    assert tokens("one.npy", table, "--source", "one.wav", "--row", 2)[1]["equal"] == 50
    np.save("padded", np.append(ONE[:100], [-1] * 5))
    code, found = tokens(table, "padded.npy", "--source", "one.wav", "--row", 0)
    assert (code, [cause["cause"] for cause in found["first"]["causes"]]) == (1, ["padding"])


@pytest.mark.parametrize(("row", "padding"), [(0, []), (1, []), (0, [-1] * 9), (1, [-1] * 9), (1, [5000]), (2, [5000])])
@pytest.mark.parametrize("other", ["whole.npy", "row.npy"])
def test_a_file_of_one_row_stands_for_it_even_if_it_is_padded(tokens, other, row, padding):
    whole = draw_ids(2300)
    ids = whole[750 * row :][:750]
    for name, values in {"whole": whole, "row": ids, "port": [*ids, *padding]}.items():
        np.save(name, values)
    code, found = tokens(other, "port.npy", "--row", row)
    assert (code, found["equal"], found["ids"]) == (bool(padding), 750, 750 + len(padding))


def test_a_file_that_stops_after_one_row(tokens, table):
    Path("ids").write_text(str(ONE[:100].tolist()))
    code, found = tokens("ids", table, "--source", "one.wav")
    assert (code, found["equal"], found["first"]["first"]["row"], found["first"]["first"]["a"]) == (1, 100, 1, None)
    assert tokens("ids", table, "--source", "one.wav", "--row", 0)[0] == 0


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "holds no ids"),
        (b'{"ids": []}', "holds no ids"),
        (b'{"count": 3, "ids": [1, 2]}', "count is 3, but holds 2"),
        (b"[1, 2.5]", "2.5 at position 1"),
        (b"[true]", "true at position 0"),
        (b"[1, -1]", "-1 at position 1"),
        (b"[1, 2", "not valid JSON"),
        (b"1,two", "'two'"),
        (b"\x93NUMPY", "not a whole .npy"),
        (b"\xff1", "not UTF-8"),
        (b"1.5e0", "1.5 at position 0"),
        (b"1 nan", "nan at position 1"),
        (b'{"codes": [1], "tokens": [2]}', 'both "tokens" and "codes"'),
        (b"1, ,2", "empty cell at line 1, column 2"),
        (b"# ids\n1;2\n;4", "empty cell at line 3, column 1"),
        (b"1,2\r\n3,\r\n5,6", "empty cell at line 2, column 2"),
        (b"1,2\n#N/A,4\n5,6", "'#N/A' in line 2"),
        ("12;1\N{NO-BREAK SPACE}034".encode(), "'1\\xa0034' in line 1"),
        (b'12,"1,034"', "neither a number"),
        (b"[[1, 2], 3]", "a list at position 0"),
        (b"<|audio_1|><|audio_x|>", "'<|audio_x|>', which is not a token like <|audio_N|>"),
        (b"<|begin_of_audio|><|audio_1|>", "is cut off"),
        (b"<mimi_2048><mimi_1>", "its 2 codebooks in order"),
    ],
)
def test_a_bad_file_is_named(tokens, data, words):
    Path("bad").write_bytes(data)
    code, message = tokens("bad", "bad")
    assert (code, message.startswith("mtk: bad: ")) == (2, True)
    assert words in message


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["a", "absent"], "absent: no such file or table"),
        (["a", "a-sources"], "holds no published table"),
        (["a", "a@9"], "has no version 9"),
        (["a", "ids"], "--source copy.wav"),
        (["a", "ids", "--source", "one"], "nearest name is one.wav"),
        (["a", "ids", "--source", "one.wav", "--row", 3], "Its last is 2"),
        (["ids", "ids", "--source", "x"], "both sides are files"),
        (["whole", "whole", "--row", 2], "has no row 2"),
        (["ids", "ids", "--dump", "x"], "needs --audio or --frames"),
        (["a", "a", "--min-equal-share", 99], "min_equal_share cannot be 99"),
        (["a", "other"], "Compare tables of one tokenizer"),
    ],
)
def test_bad_usage(tokens, table, args, words):
    Path("ids").write_text("1,2")
    Path("whole").write_text("1," * 800)
    other = Rounding()
    other.spec = replace(other.spec, name="other")
    make_table("other", {"one.wav": ONE}, other)
    code, message = tokens(*args)
    assert code == 2
    assert words in message


def test_each_of_many_sources_in_one_part_gets_its_own_ids():
    sources = {f"{n}.wav": draw_ids(30 + n, seed=n) for n in range(300)}

    table = open_ids(make_table("a", sources))

    found = {name: np.concatenate([row.ids for row in rows]).tolist() for name, rows in table.read(sources)}
    assert found == {name: ids.tolist() for name, ids in sources.items()}


def test_ids_in_quoted_cells_are_read():
    Path("ids.csv").write_text('"12","1034"\n"7","0"\n')

    assert read_ids(Path("ids.csv")).parts[0].tolist() == [[12, 1034], [7, 0]]
