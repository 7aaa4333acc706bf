import signal
import threading
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.errors import InputError
from mtk_assets.sources import expressions
from mtk_assets.sources.columns import arrow_type, as_array, common_kind, kind_of
from mtk_assets.sources.expressions import choose
from mtk_assets.sources.source import Record
from mtk_assets.tables.format import from_parquet, to_parquet
from tests.support.layouts import put

ENDLESS = "(SELECT sum(hash(n)) FROM range(10000000000000) t(n)) > 0"
ROWS = {
    "a.wav": Record("it's one", columns={"dnsmos": 3.5, "Speaker ID": 19, "tags": {"mood": "calm"}}),
    "b.wav": Record("two", columns={"dnsmos": 2, "Speaker ID": "x7"}),
    "c.wav": Record(),
}


def matching(records, expression):
    return choose(records, expression)[0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("dnsmos > 3", [True, False, False]),
        ("DNSMOS IS NULL OR source LIKE 'b%'", [False, True, True]),
        ("\"Speaker ID\" IN ('19', 'y')", [True, False, False]),
        ("text == 'it''s one' AND tags.mood = 'calm'", [True, False, False]),
    ],
)
def test_an_expression_is_judged_for_each_source(expression, expected):
    assert matching(ROWS, expression) == expected


@pytest.mark.parametrize("expression", ["3 = ANY(tags)", "EXISTS (SELECT 1 FROM unnest(tags) t(tag) WHERE tag = 3)"])
def test_a_subquery_gives_each_source_its_own_verdict(expression):
    tags = np.random.default_rng(0).integers(100, size=(5000, 2)).tolist()

    rows = {f"{n}.wav": Record(columns={"tags": own}) for n, own in enumerate(tags)}

    assert matching(rows, expression) == [3 in own for own in tags]


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("random() < 0.5", "uses random, which would give another result"),
        ("current_date > '2020-01-01'", "uses current_date"),
        ("dnsmos >", "syntax error"),
        ("dnsmos", "is not true or false"),
        ("count(*) > 1", "cannot contain aggregates"),
        ("dnsmos > avg(dnsmos) OVER ()", "cannot contain window functions"),
        ("true; SELECT 1", "Error"),
        ("__import__('os') IS NULL", "does not exist"),
        ("(SELECT count(*) FROM read_csv('mine.csv')) > 0", "disabled"),
        ("(SELECT count(*) FROM rows) > 0", "does not exist"),
    ],
)
def test_anything_else_is_refused(expression, cause):
    put("mine.csv", "a\n1\n")

    with pytest.raises(InputError, match=cause):
        matching(ROWS, expression)


def test_a_column_that_no_record_has_is_null_and_is_named():
    assert choose(ROWS, "mos IS NULL AND dnsmos > 3") == ([True, False, False], {"mos"})


def test_a_columns_case_does_not_matter():
    records = {"a": Record(columns={"Lang": "en"}), "b": Record(columns={"lang": "en"})}

    assert matching(records, "lang = 'en'") == [True, True]


@pytest.mark.parametrize("expression", ["mos > 9", "mos > '9'"])
def test_numbers_stay_numbers_beside_a_placeholder(expression):
    records = {str(value): Record(columns={"mos": value}) for value in (10, 2.5, "n/a")}

    assert matching(records, expression) == [True, False, False]
    assert matching({"alone": records["n/a"]}, "mos > 9") == [False]


@pytest.mark.slow
@pytest.mark.parametrize("expression", ["len(range(2000000000)) > 0", ENDLESS])
def test_a_costly_expression_is_refused_and_the_next_one_works(monkeypatch, expression):
    monkeypatch.setattr(expressions, "MAX_SECONDS", 2)
    with pytest.raises(InputError, match="is too costly"):
        matching(ROWS, expression)
    monkeypatch.undo()

    assert matching(ROWS, "dnsmos > 3") == [True, False, False]


def test_ctrl_c_stops_a_long_expression():
    matching(ROWS, "true")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    (timer := threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])).start()

    try:
        with pytest.raises(KeyboardInterrupt):
            matching(ROWS, ENDLESS)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


scalars = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.sampled_from(["", "a", "\ud800"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner)
)


@given(st.lists(values, min_size=1, max_size=4))
def test_any_json_values_have_one_kind_in_any_order_and_parquet_holds_it(column):
    kind = reduce(common_kind, map(kind_of, column))

    array = as_array(column, kind)

    assert kind == reduce(common_kind, map(kind_of, column[::-1]))
    assert array.type == arrow_type(kind)
    assert from_parquet(to_parquet(pa.table({"column": array})))["column"].to_pylist() == array.to_pylist()
