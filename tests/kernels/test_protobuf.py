"""The decoder of Protobuf, against Google's own, on random, merged and damaged messages."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from engine._sources.kafka.formats import protobuf
from engine._sources.kafka.formats.framing import large_binary
from engine._sources.kafka.formats.registry import Registered
from tests.effort import scaled

NUMBERS = {
    **dict.fromkeys(["int32", "sint32", "sfixed32"], (-(2**31), 2**31 - 1, -3)),
    **dict.fromkeys(["int64", "sint64", "sfixed64"], (-(2**63), 2**63 - 1, 5)),
    **dict.fromkeys(["uint32", "fixed32"], (2**32 - 1, 1)),
    **dict.fromkeys(["uint64", "fixed64"], (2**64 - 1, 300)),
    **dict.fromkeys(["float", "double"], (-1.5, 0.25)),
}
SCALARS = NUMBERS | {"bool": (True, False), "string": ("", "é😀"), "bytes": (b"", b"\xff\0"), "Kind": (0, 1, 7)}
FIELDS = " ".join(
    f"{label} {type} {label or 'plain'}_{type} = {100 * row + number};"
    for row, label in enumerate(["", "optional", "repeated"])
    for number, type in enumerate(SCALARS, 1)
)
SCHEMA = f"""syntax = "proto3";
    message Event {{
        {FIELDS} Pair pair = 400; repeated Pair pairs = 401;
        map<string, Pair> named = 402; map<int32, bool> flags = 403;
        oneof choice {{ int32 number = 404; string text = 405; }}
    }}
    message Pair {{ int32 left = 1; repeated string right = 2; }}
    enum Kind {{ NONE = 0; SOME = 1; }}"""


def compiled(text, wanted=None):
    file = protobuf.parse(Registered("protobuf", text, {}))
    decode = protobuf.decoder(file, (0,), [file], wanted or (), wanted is None)

    def rows(*payloads):
        batch = decode(large_binary(*payloads))
        batch.validate(full=True)
        return batch.to_pylist()

    return GetMessageClass(file.message_types_by_name["Event"]), rows


def random_payload(rng, kind):
    """Messages that are joined end to end merge into one."""

    def pair():
        return {"left": rng.randrange(3), "right": rng.sample("abc", rng.randrange(3))}

    def part():
        fields = {
            "pair": pair(),
            "pairs": [pair(), {}],
            "named": {rng.choice("ab"): pair()},
            "flags": {0: False, 1: True},
        }
        fields |= rng.choice([{"number": 0}, {"text": "x"}])
        for type, values in SCALARS.items():
            fields |= {f"{label}_{type}": rng.choice(values) for label in ("plain", "optional")}
            fields[f"repeated_{type}"] = rng.choices(values, k=2)
        return kind(**{name: value for name, value in fields.items() if rng.random() < 0.3}).SerializeToString()

    return b"".join(part() for _ in range(rng.randrange(4)))


def as_row(message):
    def plain(field, value):
        if field.enum_type is not None:
            return {0: "NONE", 1: "SOME"}.get(value, str(value))
        return value if field.message_type is None else as_row(value)

    def column(field):
        value = getattr(message, field.name)
        if field.name in ("named", "flags"):
            return {key: plain(field.message_type.fields[1], each) for key, each in value.items()}
        if field.is_repeated:
            return [plain(field, each) for each in value]
        return None if field.has_presence and not message.HasField(field.name) else plain(field, value)

    return {field.name: column(field) for field in message.DESCRIPTOR.fields}


def with_dicts(row):
    return row | {name: dict(row[name]) for name in ("named", "flags")}


def test_random_messages_are_what_googles_parser_finds():
    rng, (kind, rows) = random.Random(0), compiled(SCHEMA)
    payloads = [random_payload(rng, kind) for _ in range(scaled(300))]
    expected = [as_row(kind.FromString(each)) for each in payloads]
    assert list(map(with_dicts, rows(*payloads))) == expected
    _, numbers = compiled(SCHEMA, ["number"])
    assert [row["number"] for row in numbers(*payloads)] == [row["number"] for row in expected]
    assert rows() == []


def test_a_damaged_message_is_refused_or_read_as_googles_parser_reads_it():
    rng, (kind, rows), outcomes = random.Random(1), compiled(SCHEMA), set()
    for _ in range(scaled(200)):
        payload = random_payload(rng, kind)
        at = rng.randrange(len(payload) + 1)
        damaged = payload[:at] + rng.choice([b"", rng.randbytes(1), b"\xff" * 9 + b"\1"]) + payload[at + 1 :]
        try:
            expected = as_row(kind.FromString(damaged))
        except DecodeError:
            with pytest.raises(ValueError):
                rows(damaged)
            outcomes.add("refused")
        else:
            found = rows(damaged)[0]
            # Google's parser drops a map's entry that has an unknown field.
            assert all(repr(found[name]) == repr(expected[name]) for name in expected.keys() - {"named", "flags"})
            outcomes.add("read")
    assert outcomes == {"refused", "read"}


def test_well_known_and_recursive_types():
    imports = "".join(
        f'import "google/protobuf/{name}.proto";' for name in ("timestamp", "duration", "wrappers", "empty")
    )
    types = ["google.protobuf." + name for name in ("Timestamp", "Duration", "Int32Value", "Empty")] + ["Event"]
    fields = " ".join(f"{type} f{number} = {number};" for number, type in enumerate(types, 1))
    kind, rows = compiled(f'syntax = "proto3"; {imports} message Event {{ {fields} }}')
    first, inner = datetime(1, 1, 1, 0, 0, 0, 5, UTC), kind(f3={"value": 1})
    event = kind(f1=first, f2=timedelta(seconds=-1.5), f3={"value": 0}, f4={}, f5=inner)
    assert [list(row.values()) for row in rows(event.SerializeToString(), b"")] == [
        [first, timedelta(seconds=-1.5), 0, True, inner.SerializeToString()],
        [None] * 5,
    ]
    for payload, cause in [(kind(f1={"seconds": 2**62}).SerializeToString(), "range"), (b"\x7b" * 10**6, "deeply")]:
        with pytest.raises(ValueError, match=cause):
            rows(payload)


def test_proto2s_defaults_and_groups():
    kind, rows = compiled("""syntax = "proto2";
        message Event { optional int32 a = 1 [default = 7]; optional int32 b = 2; repeated int32 c = 3;
                        repeated group Item = 4 { optional int32 x = 1; } }""")
    assert rows(b"", kind(a=0, b=0, c=[1, 2], item=[{"x": 1}, {}]).SerializeToString()) == [
        {"a": 7, "b": None, "c": [], "item": []},
        {"a": 0, "b": 0, "c": [1, 2], "item": [{"x": 1}, {"x": None}]},
    ]
