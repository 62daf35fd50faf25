"""Headers, quotes, and the layouts of JSON."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import Files, InputError, JobError
from engine._kernels.text.documents import RowSplitter
from engine._sources.text import blocks
from tests.answers import T1, T2, T3, T4, answer, job_of, saved

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    "text",
    [
        f"ts,v\n{T1},1,\n{T2},2,\n",
        f"ts,v,\n{T1},1\n{T2},2,\n",
        f"ts;v\r\n{T1};1;\r\n{T2};2;\r\n{T2};0\r\n",
        f'"ts","v"\n"1","{T1}",1\n"2","{T2}",2\n',
        f"v,ts\nfirst,1,{T1}\nsecond,2,{T2}\n",
        f"#separator \\x09\n#fields\tts\tv\n#types\ttime\tcount\n{T1}\t1\n{T2}\t2\n{T2}\t-\n#close\t2025\n",
        f"#Version: 1.0\n#Fields: ts v\n{T1}\t1\n#Fields: ts v\n{T2}\t2\n",
        "#Fields: v ts\n1 2025-03-01\n2 2025-03-01\n",
        f'# made by "a program\n# ts,v\n{T1},1\n# a,"remark\n{T2},2\n',
        f"#,ts,v\n#1,{T1},1\n#2,{T2},2\n",
    ],
)
def test_headers(tmp_path, text):
    assert answer(saved(tmp_path, text)) == 3


def test_a_field_too_many_is_never_dropped(tmp_path):
    for text in (f"ts,v\n{T1},1,5\n{T2},2,5\n", f"ts,v\n{T1},1,\n{T1},1,\n{T2},2,5\n"):
        with pytest.raises(InputError, match="3 fields"):
            answer(saved(tmp_path, text))
    with pytest.raises(InputError, match="other fields"):
        answer(saved(tmp_path, f"#fields\tts\tv\n{T1}\t1\n#fields\tv\tts\n2\t{T2}\n"))


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_header(tmp_path, delimiter):
    text = f"{T1},1\n{T2},2\n".replace(",", delimiter)
    assert answer(saved(tmp_path, text, column_names=["ts", "v"])) == 3
    with pytest.raises(InputError, match="give column_names"):
        answer(saved(tmp_path, text))


@pytest.mark.parametrize("rows", [263_000, 300_000])
def test_a_ragged_row_deep_in_a_file(tmp_path, rows):
    text = "ts,v\n" + "1,a\n" * 140_000 + "1,a,x\n" + "1,a\n" * (rows - 140_001)
    result = job_of("count(v)", time_unit="s", on_invalid="reject").run(saved(tmp_path, text))
    assert (result.rejected["_row"].to_pylist(), result.stats.accepted) == ([140_000], rows - 1)


@pytest.mark.parametrize("texts", [['"a', "b", 'c"', "d"], ['"a" b', '5"', '"', '"c'], ['"a', '"b', '"c', '"d']])
@pytest.mark.parametrize("last", [True, False])
def test_stray_quotes_among_tabs_are_text(tmp_path, texts, last):
    rows = [("ts", "v"), *zip((T1, T2, T3, T4), texts, strict=True)]
    text = "".join("\t".join(row if last else row[::-1]) + "\n" for row in rows)
    assert answer(saved(tmp_path, text), "collect(v)") == texts
    assert answer(saved(tmp_path, text, quote=""), "collect(v)") == texts


@seeded
@given(
    st.lists(st.text("ab\"'\\,\t\n ", min_size=1, max_size=6).map("x{}y".format), min_size=1, max_size=30),
    st.sampled_from(",\t"),
    st.sampled_from([{}, {"quote": "'"}, {"escape": "\\"}, {"quote": "", "escape": "\\"}]),
    st.integers(1, 60),
)
def test_what_pythons_writer_quotes_or_escapes(tmp_path_factory, texts, delimiter, options, block_bytes):
    text, quote, escape = io.StringIO(), options.get("quote", '"'), options.get("escape")
    style = {"quotechar": quote or None, "quoting": csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE}
    writer = csv.writer(text, delimiter=delimiter, escapechar=escape, doublequote=not escape, **style)
    writer.writerows([("ts", "a", "b", "c", "v"), *((T1, 1, 2, 3, each) for each in texts)])
    files = saved(tmp_path_factory.mktemp("csv"), text.getvalue(), **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "HEAD_BYTES", 16)
        patch.setattr(blocks, "BLOCK_BYTES", block_bytes)
        assert answer(files, "collect(v)") == texts


@pytest.mark.parametrize(
    ("field", "value"), [(r'"say \"hi\" now"', 'say "hi" now'), (r'"a\",b"', 'a",b'), (r'"5\""', '5"')]
)
def test_backslashes_before_quotes_need_the_option(tmp_path, field, value):
    text = f"ts,v\n{T1},{field}\n"
    assert answer(saved(tmp_path, text, escape="\\"), "first(v)") == value
    with pytest.raises(InputError, match="set escape="):
        answer(saved(tmp_path, text), "first(v)")
    assert answer(saved(tmp_path, f'ts,v\n{T1},"C:\\"\n'), "first(v)") == "C:\\"


ROWS = [{"ts": T1, "v": 1, "s": '}{"[\\'}, {"ts": T2, "v": 2, "l": [{"v": 9}, {}]}]
ONE, TWO = map(json.dumps, ROWS)


@pytest.mark.parametrize(
    "text",
    [
        ONE + TWO,
        f"{ONE}\n{TWO} {json.dumps({'ts': T1})}\n",
        f"{ONE},\n{TWO},\n",
        f"\x1e{ONE}\n\x1e{TWO}\n",
        f"[{ONE}]\n[{TWO}]\n",
        json.dumps(ROWS),
        "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
        "".join(json.dumps(row, indent=0) for row in ROWS),
    ],
)
@pytest.mark.parametrize("name", ["log.json", "log"])
def test_json_in_any_layout(tmp_path, text, name):
    assert answer(saved(tmp_path, text, name)) == 3


def test_an_array_on_one_line_that_is_longer_than_a_line_may_be(tmp_path):
    assert answer(saved(tmp_path, json.dumps([ROWS[0] | {"pad": "x" * 1000}] * 20_000), "log.json")) == 20_000


@pytest.mark.parametrize("indent", [None, 2])
def test_records(tmp_path, indent):
    text = json.dumps({"note": "données", "other": {"items": 1}, "données": {"items": ROWS}, "z": []}, indent=indent)
    assert answer(saved(tmp_path, text * 2, "log.json", records="données.items")) == 6
    with pytest.raises(InputError, match=r"records='données.items'"):
        answer(saved(tmp_path, text, "log.json"))
    with pytest.raises(InputError, match="no list at 'items'"):
        answer(saved(tmp_path, text, "log.json", records="items"))


def test_damage_in_a_document(tmp_path):
    for bad in ('{"ts": 1', "7", '{"ts": "a\n', "[1]"):
        result = job_of(on_invalid="reject").run(saved(tmp_path, f"[{ONE},\n{bad},\n{TWO}]", "log.json"))
        assert (result.windows["value"].to_pylist(), result.rejected["_row"].to_pylist()) == ([3], [1])
    for end in (-1, -5):
        with pytest.raises(InputError, match="cut short"):
            answer(saved(tmp_path, json.dumps(ROWS)[:end], "log.json"))
    with pytest.raises(InputError, match="orient='records'"):
        answer(saved(tmp_path, json.dumps({"ts": {"0": T1}, "v": {"0": 1}}), "log.json"))


VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\{}[],:\n', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(
    st.lists(st.dictionaries(st.text(max_size=2), VALUES, max_size=3)),
    VALUES,
    st.sampled_from([None, 0, 2]),
    st.integers(1, 50),
)
def test_any_rows_come_out_of_any_document_however_it_is_cut(rows, other, indent, step):
    for document, paths in ((rows, []), ({"a": other, "x": {"b": other, "rows": rows}, "c": other}, [b"x.rows"])):
        text, splitter = json.dumps(document, indent=indent).encode(), RowSplitter(paths)
        lines = b"".join(splitter.feed(text[at : at + step]) for at in range(0, len(text), step))
        assert (list(map(json.loads, lines.splitlines())), splitter.open_brackets) == (rows, 0)


def test_limits_are_named_with_their_rows(tmp_path):
    deep, long = '{"a":' * 201 + "1" + "}" * 201, json.dumps({"a": "x" * (20 << 20)})
    result = job_of(on_invalid="reject").run(saved(tmp_path, "\n".join([ONE, deep, long, TWO, long]), "log.jsonl"))
    reasons = dict(zip(*result.rejected.select(["_row", "_reason"]).to_pydict().values(), strict=True))
    assert list(reasons) == [1, 2, 4] and "limit of 200" in reasons[1] and "limit of 16 MiB" in reasons[2]
    assert result.windows["value"].to_pylist() == [3]


@pytest.mark.parametrize(
    "options",
    [
        {"quote": "ab"},
        {"escape": 1},
        {"column_names": []},
        {"records": ""},
        {"version": -1},
        {"delimiter": ";", "quote": ";"},
    ],
)
def test_wrong_arguments(options):
    with pytest.raises(JobError):
        Files("log.csv", **options)


def test_quoted_lines_among_tabs_stay_one_field(tmp_path):
    trace = "Exception\n\tat foo(A.java:1)\n\tat bar()"
    assert answer(saved(tmp_path, f'ts\tv\n{T1}\t"{trace}"\n{T2}\tb\n'), "collect(v)") == [trace, "b"]


def test_a_stray_quote_swallows_no_row(tmp_path):
    text = f'ts\tk\tv\n{T1}\t"a\t1\n{T2}\tb\n{T3}\tc\t4\n{T4}\t12"\t8\n'
    result = job_of(on_invalid="reject").run(saved(tmp_path, text))
    assert (result.windows["value"].to_pylist(), result.stats.rejected) == ([13], 1)
    assert answer(saved(tmp_path, f'#fields\tts\tk\tv\n{T1}\t"a\t3\n{T2}\tb\t4\n')) == 7


def test_lines_that_only_look_like_comments_or_headers(tmp_path):
    assert answer(saved(tmp_path, f"#id,ts,v\n#1,{T1},1\n#2,{T2},2\n3,{T3},4\n"), where="id != 'x'") == 7
    assert answer(saved(tmp_path, f"#Fields: see the manual\nts,v\n{T1},1\n")) == 1
    assert answer(saved(tmp_path, '"ts","v","c"\n"3",1738155907,10,\n"7",1738155908,20,\n'), time_unit="s") == 30
