"""CSV and JSON Lines, as people really save them."""

import bz2
import csv
import gzip
import io
import json
import os
import sys
import threading
import zipfile
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import InputError
from engine._sources.description import Files
from engine._sources.opening import open_source
from engine._sources.text import blocks
from engine._sources.text import file as text
from engine._sources.text.blocks import Block
from engine._sources.text.cells import ColumnUse, TextColumn
from engine._sources.text.json_lines import JsonLines
from tests.reading import columns, needs, read

ROLES = {"time": "ts", "label": "user", "number": "amount"}
CLEAN = "ts,user,amount\n1,ann,1.5\n2,bob,20\n"
EXPECTED = {"ts": ["1", "2"], "user": ["ann", "bob"], "amount": [1.5, 20.0]}


@pytest.fixture
def save(tmp_path):
    def write(content, name="log.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "HEAD_BYTES", 256)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 256)


@pytest.fixture
def short_survey(small_blocks, monkeypatch):
    monkeypatch.setattr(text, "SURVEY_BYTES", 600)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"'),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\n,,\n  \n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("ts,user,amount", " TS ,User,AMOUNT "),
        '"ts","user","amount"\n"1","ann","1.5"\n"2","bob","20"\n',
        "\ufeff" + CLEAN,
        "Export of 5 May, all users\n\n" + CLEAN,
        "Report,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
    ],
)
def test_resaved_csv_reads_the_same(save, content):
    assert columns(save(content), **ROLES) == EXPECTED


def zipped(data, names=("log.csv", "__MACOSX/._log.csv")):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "compress",
    [
        gzip.compress,
        lambda data: gzip.compress(data[:20]) + gzip.compress(data[20:]),
        bz2.compress,
        lambda data: pa.compress(data, "zstd", asbytes=True),
        zipped,
    ],
)
def test_compression_is_told_from_the_bytes(save, compress):
    packed = compress(CLEAN.encode())
    assert columns(save(packed, "log"), **ROLES) == EXPECTED
    with pytest.raises(InputError, match="cannot be read"):
        columns(save(packed[:-9], "log"), **ROLES)


def test_a_zip_of_two_files_is_refused(save):
    with pytest.raises(InputError, match="holds 2 files"):
        columns(save(zipped(b"ts\n", ["a.csv", "b.csv"]), "logs.zip"), time="ts")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_must_be_named(save, encoding):
    path = save(CLEAN.replace("ann", "zoë").encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        columns(path, **ROLES)
    assert columns(Files(path, encoding=encoding), **ROLES)["user"] == ["zoë", "bob"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["7", "007"], ["7", "007"]),
        (["7", "+7"], ["7", "+7"]),
        (["7", "7.0"], ["7", "7.0"]),
        (["7", "-8", ""], [7, -8, None]),
        (["NA", "DE", ""], ["NA", "DE", None]),
        (["true", "false"], [True, False]),
    ],
)
def test_keys_that_are_spelled_apart_stay_apart(save, cells, expected):
    path = save("ts,user\n" + "".join(f"1,{cell}\n" for cell in cells))
    assert repr(columns(path, time="ts", label="user")["user"]) == repr(expected)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "NA", "", " 03 ", "+4"], [1, None, None, 3, 4]),
        (["1.234,5", "7"], [1234.5, 7.0]),
        (["1,234.5", "7"], [1234.5, 7.0]),
        (["1,234,567", "1,000"], [1234567, 1000]),
        (["1 234,5"], [1234.5]),
        (["0,125"], [0.125]),
        (["1.125", "2.250"], [1.125, 2.25]),
        (["1e3", "-inf"], [1000.0, float("-inf")]),
        (["9007199254740993"], [9007199254740993]),
    ],
)
def test_spellings_of_numbers(save, cells, expected):
    path = save("ts;amount\n" + "".join(f"1;{cell}\n" for cell in cells))
    assert repr(columns(path, time="ts", number="amount")["amount"]) == repr(expected)


@pytest.mark.parametrize(("cell", "decimal", "thousands"), [("1,234", ",", "."), ("1.234", ".", ",")])
def test_a_mark_that_could_mean_two_things_must_be_named(save, cell, decimal, thousands):
    path = save(f"ts;amount\n1;{cell}\n2;5\n")
    with pytest.raises(InputError, match="decimal_mark"):
        columns(path, number="amount")
    assert columns(Files(path, decimal_mark=decimal), number="amount")["amount"] == [1.234, 5]
    assert columns(Files(path, decimal_mark=thousands), number="amount")["amount"] == [1234, 5]


def test_a_stray_word_does_not_turn_numbers_into_text(save):
    path = save("ts,size\n1,9\n2,-\n3,10\n")
    table, broken = read(path, "size", time="ts")
    assert table["size"].to_pylist() == [9, None, 10]
    assert list(broken) == [1]
    assert "null_values" in broken[1]
    assert columns(Files(path, null_values="-"), "size")["size"] == [9, None, 10]


def test_given_types_win(save):
    files = Files(save("user,Amount\n7,0.10\n"), column_types={"user": "string", "amount": "decimal(12,2)"})
    assert columns(files, label="user", number="amount") == {"user": ["7"], "amount": [Decimal("0.10")]}


@pytest.mark.parametrize("pickled", [False, True])
def test_bad_csv_lines_keep_their_places(save, pickled):
    content = 'ts,user\n1,a\n\n2\n3,"b\nc"\n,\n4,d,e\n5,"torn\n6,f\n7,"g"\n,h\n8,"to'
    table, broken = read(save(content), time="ts", label="user", pickled=pickled)
    assert table["ts"].to_pylist() == ["1", None, "3", None, None, "6", "7", None, None]
    assert table["user"].to_pylist() == ["a", None, "b\nc", None, None, "f", "g", "h", None]
    assert list(broken) == [1, 3, 4, 8]
    assert "3 fields" in broken[3]
    assert "quote" in broken[4]


@pytest.mark.parametrize("bad", ['{"ts": 2, "us', "null", "[1]", "oops", "\0\0", '{"ts":' * 5000])
def test_bad_json_lines_keep_their_places(save, bad):
    path = save(f'{{"ts": 1}}\n\n{bad}\n{{"ts": 3}}\n{bad}', "log.jsonl")
    table, broken = read(path, time="ts")
    assert table["ts"].to_pylist() == [1, None, 3, None]
    assert list(broken) == [1, 3]


def test_a_bad_line_deep_in_a_json_block(save):
    records = [json.dumps({"ts": row, "amount": 1.5 if row == 9000 else 1}) for row in range(12_000)]
    records[5000], records[7000] = "{", '{"ts": 7000, "amount": "lots"}'
    table, broken = read(save("\n".join(records), "log.jsonl"), time="ts", number="amount")
    assert list(broken) == [5000, 7000]
    assert table["ts"].to_pylist() == [None if row == 5000 else row for row in range(12_000)]
    assert sum(table["amount"].drop_null().to_pylist()) == 11_998.5


DRIFTS = [
    ({"number": "x"}, 1, 1.5, [1.0, 1.5]),
    ({"label": "x"}, 7, "007", ["7", "007"]),
    ({"label": "x"}, None, "late", [None, "late"]),
    ({"number": "x"}, None, 2, [None, 2]),
]


def drifting(save, format, early, late):
    values = [early] * 300 + [late]
    if format == "jsonl":
        return save(lines(*({"ts": 1, "x": value} for value in values)), "log.jsonl")
    return save("ts,x\n" + "".join(f"1,{'' if value is None else value}\n" for value in values))


@pytest.mark.parametrize("format", ["csv", "jsonl"])
@pytest.mark.parametrize(("use", "early", "late", "expected"), DRIFTS)
def test_types_widen_within_the_survey(save, small_blocks, format, use, early, late, expected):
    found = columns(drifting(save, format, early, late), time="ts", **use)["x"]
    assert found == [expected[0]] * 300 + [expected[1]]


def test_keys_of_a_long_csv_are_text(save, short_survey):
    assert columns(drifting(save, "csv", 7, "007"), time="ts", label="x")["x"][-2:] == ["7", "007"]


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_rows_past_the_survey_come_in_a_wider_type(save, short_survey, format):
    source = open_source(drifting(save, format, 1, 1.5), needs(time="ts", number="x"))
    last = [chunk.batch for piece in source.pieces() for chunk in piece.chunks()][-1]
    assert (source.schema.field("x").type, last["x"][-1].as_py()) == (pa.int64(), 1.5)


def test_json_fields_nested_late_and_in_another_case(save, small_blocks):
    records = [{"Meta": {"TS": "2024-01-01T00:00:00+01:00", "other": [1]}, "a.b": 1}] * 50
    path = save(lines(*records, {"Meta": None, "error": {"code": 5}}), "log.jsonl")
    found = columns(path, "a.b", "error.code", time="meta.ts")
    assert found["meta"][0] == {"ts": "2024-01-01T00:00:00+01:00"}
    assert found["a.b"][-2:] == [1, None]
    assert found["error"][-2:] == [{"code": None}, {"code": 5}]


def test_every_column_can_be_carried(save):
    path = save(lines({"ts": 1, "tags": ["a"], "geo": {"lat": 1.5}, "ok": True, "n": "7"}), "log.jsonl")
    expected = {"ts": [1], "tags": ['["a"]'], "geo": [{"lat": 1.5}], "ok": [True], "n": ["7"]}
    assert columns(path, time="ts", everything=True) == expected
    path = save("ts,zip,n,note\n1,00501,2,3\n2,10001,2.5,x\n")
    expected = {"ts": ["1", "2"], "zip": ["00501", "10001"], "n": [2, 2.5], "note": ["3", "x"]}
    assert columns(path, time="ts", everything=True) == expected


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "log.csv", "empty"),
        ("time,usr\n1,a\n", "log.csv", "no column 'user'. Did you mean 'usr'"),
        ("Title\n\ntime;usr\n1;a\n2;b\n", "log.csv", "Did you mean 'usr'"),
        ('{"usr": 1}\n', "log.jsonl", "Did you mean 'usr'"),
        ("user,user\n1,2\n", "log.csv", "2 columns named"),
        ('[{"user": 1}', "log.json", "cut short"),
    ],
)
def test_unusable_files_name_the_cause(save, content, name, message):
    with pytest.raises(InputError, match=message):
        columns(save(content, name), label="user")


def test_an_endless_line_is_refused(save, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(InputError, match="more than 1 MiB"):
        columns(save("x" * (5 << 20)), time="ts")


def test_text_files_share_their_types(save, tmp_path):
    save("ts,user,amount\n1,7,1\n", "a.csv")
    save("", "b.csv")
    save("AMOUNT;TS;user\n2,5;2;007\n", "c.csv")
    save("ts,user\n", "d.csv")
    save("ts\n3\n", "e.csv")
    assert columns(tmp_path, **ROLES) == {"ts": ["1", "2", "3"], "user": ["7", "007", None], "amount": [1, 2.5, None]}


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_standard_input_is_read_once(monkeypatch, encode):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(encode(CLEAN.encode()))))
    source = open_source("-", needs(**ROLES))
    assert not source.rereadable
    assert [chunk.batch.to_pydict() for piece in source.pieces() for chunk in piece.chunks()] == [EXPECTED]
    with pytest.raises(InputError, match="only once"):
        list(source.pieces())


def test_a_quiet_pipe_gives_up_the_rows_that_have_come(monkeypatch):
    monkeypatch.setattr(blocks, "PIPE_PATIENCE", 0.01)
    outlet, inlet = os.pipe()
    os.write(inlet, b"ts,amount\n1,1\n2,")
    give_up = threading.Timer(20, os.close, [inlet])
    give_up.start()
    with open(outlet) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        pieces = open_source("-", needs(time="ts", number="amount")).pieces()
        assert next(next(pieces).chunks()).batch["amount"].to_pylist() == [1]
        give_up.cancel()
        os.write(inlet, b"2.5\n")
        os.close(inlet)
        assert next(next(pieces).chunks()).batch["amount"].to_pylist() == [2.5]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('ab,;"\n\r é', min_size=1, max_size=30), min_size=1, max_size=40), st.sampled_from(",;"))
def test_whatever_python_writes_comes_back(tmp_path_factory, keys, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("ts", "user"), *enumerate(keys)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "HEAD_BYTES", 16)
        patch.setattr(blocks, "BLOCK_BYTES", 16)
        assert columns(path, time="ts", label="user")["user"] == keys


json_texts = st.text('a"\\/\n\x00é€😀', max_size=6)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | json_texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_texts, inner, max_size=3),
    max_leaves=5,
)
json_lines = st.builds(
    lambda record, escaped: json.dumps(record, ensure_ascii=escaped).encode(),
    st.fixed_dictionaries({"x": json_values, "é": st.fixed_dictionaries({}, optional={"y": json_values})}),
    st.booleans(),
)
damage = st.sampled_from(
    [b"", b"\\ud83d", b"\\u12", b"\xed\xa0\x80", b"\xc0\x80", *map(bytes, zip(b'{}[],:"\\ 0-.e\xff'))]
)


@given(st.lists(st.tuples(json_lines, st.integers(0, 150), damage, st.integers(0, 1)), min_size=1, max_size=20))
def test_json_lines_are_judged_and_read_as_python_does(edits):
    given = [line[:at] + put + line[at + cut :] if at < len(line) else line for line, at, put, cut in edits]
    given = [b'{"x":"","\xc3\xa9":{"y":""}}', *given]
    content = b"\n".join(given) + b"\n"
    as_text = {name: TextColumn(name, ColumnUse.LABEL, pa.string()) for name in ("x", "é.y")}
    converted, count, broken = JsonLines("log", content, Files("log"), needs(*as_text)).parse(
        Block(pa.py_buffer(content)), as_text
    )
    assert count == len(given)
    for row, line in enumerate(given):
        try:
            record = json.loads(line.decode())
        except ValueError:
            record = None
        assert (row in broken) == (not isinstance(record, dict))
        expected = [None, None] if row in broken else [record.get("x"), record.get("é", {}).get("y")]
        for value, cell in zip(expected, (each.values[row].as_py() for each in converted), strict=True):
            if isinstance(value, str):
                assert cell == value.encode(errors="backslashreplace").decode()
            else:
                assert repr(cell and json.loads(cell)) == repr(value)


@pytest.mark.parametrize(("depth", "bad"), [(200, []), (201, [1]), (1_000_000, [1])])
def test_json_may_nest_200_deep(save, depth, bad):
    deep = '{"ts":2,"x":' + "[" * (depth - 1) + "]" * (depth - 1) + "}\n"
    assert list(read(save(lines({"ts": 1}) + deep, "log.jsonl"), time="ts")[1]) == bad


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([b"ts,user,amount\n", b'{"ts":1,"user":2,"amount":3}\n']),
    st.lists(
        st.sampled_from(
            [
                *(bytes([byte]) for byte in b'\n\r,,"{}:1.-e \0\xff'),
                *(b"1,2,3\n", b"007", b"true", b"NA", b"9" * 20, b'{"ts":', b'{"user":', b'{"amount":', b"}\n"),
            ]
        ),
        max_size=25,
    ),
)
def test_any_bytes_give_rows_or_an_input_error(tmp_path_factory, first_line, parts):
    path = tmp_path_factory.getbasetemp() / "any"
    path.write_bytes(first_line + b"".join(parts))
    try:
        table, broken = read(path, **ROLES)
    except InputError:
        return
    table.validate(full=True)
    assert all(table["ts"][row].as_py() is None for row, reason in broken.items() if reason.startswith("The line"))
