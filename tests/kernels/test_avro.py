"""The decoder of Avro, against fastavro, on random schemas and on damaged messages."""

import io
import itertools
import json
import random
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import fastavro
import pyarrow as pa
import pytest

from engine._sources.kafka.formats import avro as decoding
from engine._sources.kafka.formats.framing import large_binary
from engine._sources.kafka.formats.registry import Registered
from tests.effort import scaled
from tests.registries import avro, record


def decoder(writer, reader=None, wanted=None):
    own, other = (decoding.parse(Registered("avro", json.dumps(each), {})) for each in (writer, reader or writer))
    return decoding.decoder(own, (), [other], wanted or (), wanted is None)


def decoded(writer, values, **options):
    batch = decoder(writer, **options)(large_binary(*(avro(writer, each) for each in values)))
    batch.validate(full=True)
    return batch


def logical(type, meaning, **more):
    return {"type": type, "logicalType": meaning, **more}


def random_type(rng, names, depth):
    """Return a schema, and a function that makes a value of it."""

    def moment():
        return datetime(1970, 1, 1) + timedelta(milliseconds=rng.randrange(-(10**12), 10**13))

    def digits(count, scale):
        return lambda: Decimal(f"{rng.randrange(1 - 10**count, 10**count) // 10 ** rng.randrange(count)}e-{scale}")

    name = f"n{next(names)}"
    leaves = [
        ("boolean", lambda: rng.random() < 0.5),
        ("int", lambda: rng.choice([-(2**31), 2**31 - 1, rng.randrange(-99, 99)])),
        ("long", lambda: rng.choice([-(2**63), 2**63 - 1, rng.randrange(-(2**40), 2**40)])),
        ("float", lambda: rng.randrange(-99, 99) / 4),
        ("double", rng.random),
        ("string", lambda: "".join(rng.choices("aé\0😀", k=rng.randrange(40)))),
        ("bytes", lambda: rng.randbytes(rng.randrange(4))),
        ({"type": "fixed", "name": name, "size": 3}, lambda: rng.randbytes(3)),
        ({"type": "enum", "name": name, "symbols": list("ABC")}, lambda: rng.choice("ABC")),
        (logical("bytes", "decimal", precision=38, scale=2), digits(38, 2)),
        (logical("bytes", "decimal", precision=60), digits(60, 0)),
        (logical("fixed", "decimal", name=name, size=20, precision=12, scale=3), digits(12, 3)),
        (logical("int", "date"), lambda: moment().date()),
        (logical("int", "time-millis"), lambda: moment().time()),
        (logical("long", "time-micros"), lambda: moment().time()),
        (logical("long", "timestamp-millis"), lambda: moment().replace(tzinfo=UTC)),
        (logical("long", "local-timestamp-micros"), moment),
    ]
    kind = rng.choice(["leaf", "leaf", "array", "map", "nullable", "record"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice(leaves)
    if kind == "record":
        return random_record(rng, names, depth - 1)
    inner, make = random_type(rng, names, depth - 1)
    if kind == "array":
        return {"type": "array", "items": inner}, lambda: [make() for _ in range(rng.randrange(3))]
    if kind == "map":
        return {"type": "map", "values": inner}, lambda: {key: make() for key in "ab"[: rng.randrange(3)]}
    branches = inner if isinstance(inner, list) else rng.sample(["null", inner], 2)
    return branches, lambda: make() if rng.random() < 0.6 else None


def random_record(rng, names, depth):
    fields = {f"f{number}": random_type(rng, names, depth) for number in range(rng.randrange(1, 5))}
    schema = record(f"n{next(names)}", **{name: type for name, (type, _) in fields.items()})
    return schema, lambda: {name: make() for name, (_, make) in fields.items()}


def test_random_records_are_what_was_written():
    rng = random.Random(0)
    for _ in range(scaled(150)):
        schema, make = random_record(rng, itertools.count(), 3)
        values = [make() for _ in range(rng.randrange(8))]
        assert decoded(schema, values).to_pylist(maps_as_pydicts="strict") == values
        last = schema["fields"][-1]["name"]
        column = decoded(schema, values, wanted=[last])[last]
        assert column.to_pylist(maps_as_pydicts="strict") == [each[last] for each in values]


def test_a_damaged_message_is_refused_or_read_as_fastavro_reads_it():
    rng, outcomes = random.Random(1), set()
    for _ in range(scaled(60)):
        schema, make = random_record(rng, itertools.count(), 3)
        decode, whole = decoder(schema), avro(schema, make())
        for at in rng.sample(range(len(whole)), min(len(whole), 8)):
            with pytest.raises(ValueError):
                decode(large_binary(whole, whole[:at], whole))
            damaged = whole[:at] + bytes([rng.choice([0, 1, 2, 127, 255])]) + whole[at + 1 :]
            try:
                (row,) = decode(large_binary(damaged)).to_pylist()
            except (ValueError, OverflowError):  # Python's dates have a smaller range than Arrow's.
                outcomes.add("refused")
                continue
            if "'map'" not in str(schema) and "nan" not in str(row):
                assert row == fastavro.schemaless_reader(io.BytesIO(damaged), schema)
                outcomes.add("read")
    assert outcomes == {"refused", "read"}


@pytest.mark.parametrize(
    ("type", "payload", "cause"),
    [
        ({"type": "array", "items": "null"}, avro("long", 2**62), "more items"),
        ({"type": "array", "items": "null"}, avro("long", -(2**63)) + b"\0", "more items"),
        (["null", "Event"], b"\2" * 100_000, "too deeply"),
        ("long", b"\xff" * 11, "64 bits"),
        ("int", avro("long", 2**31), "range"),
        ("string", b"\2\xff", "UTF8"),
        ("bytes", avro("long", 2**63 - 1), "too soon"),
        (logical("bytes", "decimal", precision=2), avro("bytes", b"\x64"), "precision"),
        (logical("bytes", "decimal", precision=38), avro("bytes", b"\0" + b"\xff" * 16), "precision"),
    ],
    ids=range(9),
)
def test_messages_past_a_limit(type, payload, cause):
    with pytest.raises(ValueError, match=cause):
        decoder(record(v=type))(large_binary(payload))


def test_an_array_in_blocks_that_give_their_sizes():
    schema = record(v={"type": "array", "items": "int"}, after="int")
    payload = b"".join(avro("long", each) for each in (-2, 2, 7, 8, 1, 9, 0, 5))
    assert decoder(schema)(large_binary(payload)).to_pylist() == [{"v": [7, 8, 9], "after": 5}]


def test_types_come_from_the_schema_alone():
    types = {
        "money": (logical("bytes", "decimal", precision=12, scale=2), pa.decimal128(12, 2)),
        "maybe": (["null", "int"], pa.int32()),
        "number": (["int", "null", "double"], pa.float64()),
        "either": (["long", "string"], pa.string()),
        "mixed": (
            ["long", {"type": "array", "items": "long"}],
            pa.struct({"long": pa.int64(), "array": pa.list_(pa.int64())}),
        ),
        "at": (logical("long", "timestamp-nanos"), pa.timestamp("ns", "UTC")),
        "id": (logical("string", "uuid"), pa.string()),
        "raw_id": (logical("fixed", "uuid", name="Id", size=16), pa.uuid()),
        "unknown": (logical("long", "furlongs"), pa.int64()),
        "parent": (["null", "Event"], pa.binary()),
    }
    schema = record(**{name: type for name, (type, _) in types.items()})
    assert decoded(schema, []).schema == pa.schema({name: type for name, (_, type) in types.items()})
    row = dict.fromkeys(types) | {"money": Decimal(1), "number": 1, "either": 7, "mixed": [1], "at": 0, "unknown": 0}
    row |= {"id": str(uuid.UUID(int=1)), "raw_id": bytes(16)}
    batch = decoded(schema, [row, row | {"number": 2.5, "either": "x", "mixed": 3, "parent": row}])
    assert batch.select(["number", "either", "mixed", "parent"]).to_pydict() == {
        "number": [1, 2.5],
        "either": ["7", "x"],
        "mixed": [{"long": None, "array": [1]}, {"long": 3, "array": None}],
        "parent": [None, avro(schema, row)],
    }


def test_a_writer_is_resolved_against_the_reader_as_fastavro_does():
    def color(*symbols, **more):
        return {"type": "enum", "name": "Color", "symbols": symbols, **more}

    inner = record("Inner", old="int")
    writer = record(
        "Old", a="int", b="long", c="string", e=color("RED", "TEAL"), list={"type": "array", "items": inner}
    )
    wider = record("Inner", new=("double", {"aliases": ["old"]}), added=("string", {"default": "é"}))
    reader = record(
        list={"type": "array", "items": wider},
        a=["null", "long"],
        b="double",
        c="bytes",
        e=color("OTHER", "RED", default="OTHER"),
        none=(["null", "long"], {"default": None}),
        some=(["long", "null"], {"default": -5}),
        tags=({"type": "map", "values": {"type": "array", "items": "float"}}, {"default": {"k": [1.5], "j": []}}),
        nested=(record("Nested", x="boolean", y="Color"), {"default": {"x": True, "y": "RED"}}),
    ) | {"aliases": ["Old"]}
    values = [{"a": 1, "b": 2**60 + 1, "c": "x", "e": each, "list": [{"old": 3}] * 2} for each in ("RED", "TEAL")]
    writer, reader = json.loads(json.dumps([writer, reader]))
    expected = [fastavro.schemaless_reader(io.BytesIO(avro(writer, each)), writer, reader) for each in values]
    assert decoded(writer, values, reader=reader).to_pylist(maps_as_pydicts="strict") == expected


def test_a_recursive_field_has_one_type_whether_it_was_written_or_not():
    reader = record(id="long", parent=(["null", "Event"], {"default": None}))
    assert decoded(record(id="long"), [], reader=reader).schema == decoded(reader, []).schema


def test_defaults_of_logical_types():
    reader = record(
        money=(logical("bytes", "decimal", precision=4, scale=2), {"default": "\u00ff"}),
        day=(logical("int", "date"), {"default": 1}),
        hour=logical("int", "time-millis"),
    )
    (row,) = decoded(record(hour="int"), [{"hour": 1000}], reader=reader).to_pylist()
    assert row == {"money": Decimal("-0.01"), "day": date(1970, 1, 2), "hour": time(0, 0, 1)}


def test_fields_that_take_no_bytes_cost_no_time():
    """The unread field holds 2**60 nulls."""
    nothing = record("R0", a="null")
    for level in range(1, 61):
        nothing = record(f"R{level}", a=nothing, b=f"R{level - 1}")
    decode = decoder(record(unread=nothing, v="long"), wanted=["v"])
    assert decode(large_binary(avro("long", 7)))["v"].to_pylist() == [7]


@pytest.mark.parametrize(
    ("type", "default", "expected"),
    [("string", None, None), ("int", 2**40, None), (record("Inner", a="long"), {}, None), ({"type": "double"}, 1, 1.0)],
)
def test_a_default_that_does_not_fit_its_type_counts_as_none(type, default, expected):
    reader = record(v="long", added=(type, {"default": default}))
    assert decoded(record(v="long"), [{"v": 1}], reader=reader).to_pylist() == [{"v": 1, "added": expected}]
