"""What counts as a number, and which bad cells matter."""

import json
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from engine import InputError
from engine._sources.text import blocks, file
from tests.answers import T1, T2, T3, T4, answer, column, job_of, saved

DOORS = f"ts,kind,v\n{T1},t,1\n{T2},t,2\n{T3},t,3\n{T4},door,open\n"


def lines(*values):
    return "".join(json.dumps({"ts": T1, "v": value, "w": "950"}) + "\n" for value in values)


def test_numbers_that_are_text_compare_as_numbers(tmp_path):
    files = saved(tmp_path, lines("900", "1000"), "log.jsonl")
    assert (answer(files, "max(v)"), answer(files, "min(v)", key="w")) == (1000, 900)
    assert answer(files, "max(x)", columns={"x": "v"}) == 1000
    assert answer(files, "sum(x)", columns={"x": "v + w"}) == 3800
    assert answer(files, "count()", where="v > w or v < w and v > 1000") == 1
    assert answer(saved(tmp_path, lines("900", "1000"), "log.jsonl", column_types={"v": "string"}), "max(v)") == "900"


@pytest.mark.parametrize(
    ("values", "highest"), [(["007", "10", "9"], 10), (["00501", "10001"], "10001"), (["Nan", "Ann"], "Nan")]
)
def test_codes_and_names(tmp_path, values, highest):
    assert answer(saved(tmp_path, column(*values)), "max(v)") == highest


def test_numbers_among_words_never_compare_as_text(tmp_path, monkeypatch):
    files = saved(tmp_path, column(*["none"] * 9000, 900, 1000))
    with pytest.raises(InputError, match="'none', which is not a number"):
        answer(files, "max(v)")
    assert job_of("max(v)", on_invalid="reject").run(files).windows["value"].to_pylist() == [1000]
    monkeypatch.setattr(file, "SURVEY_BYTES", 1)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    with pytest.raises(InputError, match="column_types"):
        answer(files, "max(v)")


@pytest.mark.parametrize("sentinel", ["-200", "-200.0", -200, "-2e2"])
def test_a_null_sentinel_matches_by_value(tmp_path, sentinel):
    assert answer(saved(tmp_path, column(2.5, "-200.0", -200), null_values=[sentinel]), "mean(v)") == 2.5
    assert answer(saved(tmp_path, column(3, -200), null_values=[sentinel]), "min(v)") == 3
    assert answer(saved(tmp_path, f"ts;v\n{T1};2,5\n{T1};-200,0\n", null_values=[sentinel]), "mean(v)") == 2.5
    assert answer(saved(tmp_path, lines(2.5, -200.0), "log.jsonl", null_values=[sentinel]), "mean(v)") == 2.5


@pytest.mark.parametrize(("first", "odd"), [(1, "0x10"), (1.5, "nan(1)")])
def test_what_is_a_number_does_not_depend_on_the_neighbours(tmp_path, first, odd):
    for rest in ([], ["NA"]):
        result = job_of(on_invalid="reject").run(saved(tmp_path, column(*[first] * 9000, odd, *rest)))
        assert result.rejected["_row"].to_pylist() == [9000]


@pytest.mark.parametrize(
    "options",
    [
        {"where": "kind == 't'"},
        {"where": "v > 0 and kind == 't'"},
        {"where": "not (v < 0 or kind == 'door')"},
        {"where": "v != 'open'"},
        {"where": "v not in ('open', 'shut') and v > 0"},
        {"where": pc.field("kind") == "t"},
        {"where": "is_t", "columns": {"is_t": "kind == 't'", "v": "v * 1"}},
        {"where": "kind == 't'", "order": "arrival", "arrival": "ts"},
        {"where": "kind == 't'", "align": "1s"},
        {"where": "v != 'open'", "watermark": "hindsight()"},
    ],
)
def test_a_row_that_where_drops_is_not_judged(tmp_path, options):
    assert answer(saved(tmp_path, DOORS), **options) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"where": "v > 0"},
        {"where": "v is not None"},
        {"where": "kind != 'x'"},
        {"where": "w > 0", "columns": {"w": "v * 2"}},
        {"where": pc.field("v") > 0},
        {"order": "arrival", "arrival": "ts"},
        {"align": "1s"},
    ],
)
def test_a_bad_cell_never_drops_its_row_in_silence(tmp_path, options):
    result = job_of(on_invalid="reject", **options).run(saved(tmp_path, DOORS))
    (rejected,) = result.rejected.to_pylist()
    assert (rejected["_row"], rejected["ts"], result.stats.filtered) == (3, T4, 0) and "'open'" in rejected["_reason"]


def test_a_cell_that_decides_nothing_is_not_judged(tmp_path):
    assert answer(saved(tmp_path, DOORS), "count()", where="kind == 'door' or v > 2") == 2


def test_a_dropped_row_need_not_be_computable():
    table = pa.table({"ts": [T1, T2], "v": [1, 2**62]})
    assert answer(table, "sum(w)", columns={"w": "v * 4"}, where="v < 10") == 4


def test_types_that_are_given(tmp_path):
    def read(type, *values):
        return answer(saved(tmp_path, column(*values), column_types={"v": type}), "collect(v)")

    assert read("int64", "7.0", 8) == [7, 8]
    assert read("duration[s]", "0:01:30") == read("duration[s]", 90) == [timedelta(seconds=90)]
    assert read(pa.timestamp("s", "UTC"), "29/Jan/2025:01:00:00 +0100") == [datetime(2025, 1, 29, tzinfo=UTC)]
    with pytest.raises(InputError, match=r"row 1 .*'maybe'"):
        read("bool", "TRUE", "maybe")


def test_padded_numbers_that_meet_another_column_are_numbers(tmp_path):
    files = saved(tmp_path, column("09,050", "10,090", header="ts,v,w"))
    assert answer(files, "max(x)", columns={"x": "v + w"}, where="v < w") == 100


@pytest.mark.parametrize("mark", [None, ","])
def test_a_decimal_comma_in_json_text_leaves_its_numbers_alone(tmp_path, mark):
    assert answer(saved(tmp_path, lines("1,5", 1.125), "log.jsonl", decimal_mark=mark)) == 2.625
    assert answer(saved(tmp_path, lines("1,5", 1.125, 2), "log.jsonl", decimal_mark=mark)) == 4.625


def test_times_in_dropped_rows_leave_numbers_numbers(tmp_path):
    files = saved(tmp_path, column("t,900", "t,1000", "d,1m30s", f"d,{T1}", f"d,{T2}", f"d,{T3}", header="ts,k,v"))
    assert (answer(files, where="k == 't'"), answer(files, "max(v)", where="k == 't'")) == (1900, 1000)


def test_a_sentinel_among_epoch_times(tmp_path):
    files = saved(tmp_path, "ts,v\n-1.0,1\n1738155907.0,2\n", null_values=["-1"])
    assert job_of(time_unit="s", on_invalid="reject").run(files).rejected["_reason"].to_pylist() == ["null event time"]
