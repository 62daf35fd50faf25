"""The function `json`, and the reading of JSON arrays for `explode`, against Python's own parser."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Job, JobError
from engine._spec.expressions import parse_expression
from engine._spec.json_text import json_items
from engine._spec.operands import READING, Reading
from engine._times import Spelling

NAMES = ["a", "b", "0", "1", 'é"']
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=10,
)
styles = st.fixed_dictionaries({"indent": st.sampled_from([None, 1]), "ensure_ascii": st.booleans()})
layouts = st.sampled_from([pa.string(), pa.large_string(), pa.string_view(), pa.binary()])


def fields(path, texts, bad_cells=None):
    batch = pa.record_batch({"v": texts})
    return parse_expression(f"json(v, {path!r})").evaluate(batch, bad_cells=bad_cells).to_pylist()


def value_at(document, path):
    for name in path:
        if isinstance(document, list):
            document = {str(index): item for index, item in enumerate(document)}
        document = document.get(name) if isinstance(document, dict) else None
    return document


def assert_stands_for(text, value):
    assert (text if isinstance(value, str | None) else json.loads(text)) == value


@given(st.lists(documents, max_size=5), st.lists(st.sampled_from(NAMES), min_size=1, max_size=3), styles, layouts)
def test_a_field_is_what_python_finds(values, path, style, layout):
    texts = pa.array(["left out", None, *(json.dumps(each, **style) for each in values)], layout)[1:]
    for found, document in zip(fields(".".join(path), texts), [None, *values], strict=True):
        assert_stands_for(found, value_at(document, path))


@given(st.lists(st.none() | st.lists(documents, max_size=4), max_size=4), styles)
def test_the_items_of_an_array_are_what_python_finds(arrays, style):
    READING.set(Reading(Spelling(), None))
    lists = json_items(pa.array([None, *(json.dumps(each, **style) for each in arrays)], pa.string()), "v")
    lists.validate(full=True)
    for found, array in zip(lists.to_pylist(), [None, *arrays], strict=True):
        assert (found is None) == (array is None)
        for text, item in zip(found or (), array or (), strict=True):
            assert_stands_for(text, item)


def test_text_that_is_no_array_has_no_items():
    READING.set(Reading(Spelling(), bad := []))
    assert json_items(pa.array(['{"a": 1}', "[1", '"[1]"', "[1]"]), "v").to_pylist() == [None, None, None, ["1"]]
    assert bad[0].texts.to_pylist() == ['{"a": 1}', "[1", '"[1]"', None]


@given(documents, styles, st.data())
def test_damaged_text_is_a_bad_cell_just_where_python_refuses_it(document, style, data):
    text = json.dumps({"a": document}, **style).encode()
    at = data.draw(st.integers(1, len(text)))
    insert = data.draw(st.sampled_from([b"", b'"', b"\\", b"\n", b"\0", b"\xff", b"}", b",", b"1"]))
    text = text[:at] + insert + text[at + data.draw(st.sampled_from([0, 1, len(text)])) :]
    (found,) = fields("a", pa.array([text]), bad := [])
    try:
        json.loads(text.decode())
    except ValueError:
        assert (found, len(bad)) == (None, 1)
    else:
        assert not bad


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("tags.http.status", "200"),
        ("items.1.id", "1.50"),
        ("$.items[1].id", "1.50"),
        ("$['items'][1][\"id\"]", "1.50"),
        ('lax $.tags."http.status"', "200"),
        ("['tags']['http.status']", "200"),
        ("$['items[*]']", None),
        ("items[10]", None),
        ("items.0", '{"id":\n7}'),
        ("tags", '{"http.status": 200}'),
    ],
)
def test_paths(path, expected):
    assert fields(path, ['{"tags": {"http.status": 200}, "items": [{"id":\n7}, {"id": 1.50}]}']) == [expected]


@pytest.mark.parametrize("call", ["json(v, '')", "json(v, 3)", "json(v)", "json(v, w)", f"json(v, '{'a.' * 500}a')"])
def test_a_wrong_path_is_refused_when_the_job_is_built(call):
    with pytest.raises(JobError):
        parse_expression(call)


@pytest.mark.parametrize("path", ["a[*].b", "$.a.*", "a[-1]", "$.a[#-1]", "a[0:2]", "a[0,1]", "$..b", "a[?(@.b > 1)]"])
def test_a_path_that_would_only_ever_give_null_is_refused(path):
    with pytest.raises(JobError, match="must name one value"):
        parse_expression(f"json(v, {path!r})")


def test_a_column_of_parquets_json_type(tmp_path):
    payloads = pa.array(['{"amount": 2}', None, '{"amount": 3}'], pa.json_())
    pq.write_table(pa.table({"ts": [1, 2, 3], "payload": payloads}), tmp_path / "log.parquet")
    job = Job(time="ts", time_unit="s", window="tumbling(1m)", aggregates={"total": "sum(json(payload, 'amount'))"})
    assert job.run(tmp_path / "log.parquet").windows["total"].to_pylist() == [5]


def test_no_rows():
    assert fields("a", pa.array([], pa.string())) == []


def test_errors_name_the_cause():
    with pytest.raises(InputError, match="not from int64"):
        fields("a", [1])
    with pytest.raises(InputError, match="which is not JSON"):
        fields("a", [b"\xff"])
    with pytest.raises(InputError, match="which is not JSON"):
        fields("a", ["[" * 100_000])


def test_an_export_of_kcat(tmp_path):
    events = [
        {"at": "2025-01-01T00:00:01Z", "user": {"id": 7}, "amount": 9, "took": "9s"},
        {"at": "2025-01-01T00:00:02Z", "user": {"id": 7}, "amount": 10.5, "took": "1m30s"},
        {"at": "2025-01-01T00:00:03Z", "user": {"id": 7}, "amount": 1},
    ]
    payloads = [*map(json.dumps, events), '{"at": "2025-01-01T00:00:04Z", "us']
    lines = [json.dumps({"topic": "t", "offset": n, "key": None, "payload": each}) for n, each in enumerate(payloads)]
    (tmp_path / "export.jsonl").write_text("\n".join(lines))
    job = Job(
        time="at",
        columns={"at": "json(payload, 'at')", "user": "json(payload, 'user.id')"},
        where="json(payload, 'amount') > 2",
        key="user",
        window="tumbling(1m)",
        aggregates={"total": "sum(json(payload, 'amount'))", "longest": "seconds(max(json(payload, 'took')))"},
        on_invalid="reject",
    )
    result = job.run(tmp_path / "export.jsonl")
    assert result.windows.select(["user", "total", "longest"]).to_pylist() == [
        {"user": "7", "total": 19.5, "longest": 90}
    ]
    assert (result.stats.filtered, result.stats.rejected) == (1, 1)
    assert "which is not JSON" in result.rejected["_reason"][0].as_py()
