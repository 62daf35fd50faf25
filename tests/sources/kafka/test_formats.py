"""Messages in the framings of a schema registry, and JSON whose fields come late."""

import gzip
import json
import random
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf.message_factory import GetMessageClass

from engine import FloodmarkWarning, InputError, Job
from engine._migrations.avro_values import as_in_format_2
from engine._sources.kafka import source
from engine._sources.kafka.formats import protobuf
from engine._sources.kafka.formats.framing import by_frame, large_binary
from engine._sources.kafka.formats.registry import Registered
from tests.brokers import events
from tests.registries import avro, record

JOB = Job(time="ts", time_unit="s", window="tumbling(1d)", watermark="monotonic()", aggregates={"s": "sum(v)"})
MONEY = {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2}


@pytest.fixture
def log(mock_topic, registry, monkeypatch):
    """The topic, with a sample so small that a few messages lie beyond it."""
    monkeypatch.setattr(source, "SAMPLE_MESSAGES", 2)
    monkeypatch.setattr("engine._sources.kafka.batching.BATCH_MESSAGES", 3)
    mock_topic.subject = f"{mock_topic.name}-value"
    mock_topic.read = lambda format, **options: mock_topic.source(format=format, config=registry.config, **options)
    mock_topic.put = lambda *values: mock_topic.send((0, 0, each) for each in values)
    return mock_topic


def avro_writer(registry, subject=None, **fields):
    schema = record(ts="long", **fields)
    frame = registry.add(schema, subject)
    return lambda **values: frame + avro(schema, {"ts": 1} | values)


def proto(text):
    return f'syntax = "proto3"; package shop; {text}'


def proto_writer(registry, text, subject=None):
    frame = registry.add(proto(text), subject, "PROTOBUF")
    file = protobuf.parse(Registered("protobuf", proto(text), {}))
    kind = GetMessageClass(file.message_types_by_name["Event"])
    return lambda **values: frame + b"\0" + kind(**{"ts": 1} | values).SerializeToString()


def total(kafka, job=JOB):
    (value,) = job.run(kafka).windows["s"].to_pylist()
    return value


def stored_total(folders):
    (value,) = pq.read_table(folders["out"] / "windows")["s"].to_pylist()
    return value


@pytest.mark.parametrize(
    ("type", "first", "later"), [(MONEY, Decimal("9.99"), Decimal(10)), (["null", "long"], None, 5)]
)
def test_the_first_values_do_not_choose_an_avro_type(log, registry, folders, type, first, later):
    write = avro_writer(registry, v=type)
    log.put(write(v=first))
    JOB.write(log.read("avro"), **folders, finish=False)
    log.put(write(v=later))
    JOB.write(log.read("avro"), **folders)
    assert stored_total(folders) == (first or 0) + later


@pytest.mark.parametrize("has_subject", [True, False])
def test_avro_gets_the_defaults_and_names_of_the_newest_schema(log, registry, has_subject):
    subject = log.subject if has_subject else None
    bare, old = avro_writer(registry, subject), avro_writer(registry, subject, amount="int")
    new = avro_writer(registry, subject, v=("long", {"default": 1, "aliases": ["amount"]}))
    log.put(*[bare()] * 4, old(amount=10), new(v=2**40))
    assert total(log.read("avro")) == 2**40 + 14
    assert all(query["subject"] == [log.subject] for path, query in registry.asked if "/ids/" in path)


def test_a_run_goes_on_under_the_name_and_the_default_that_it_began_with(log, registry, folders):
    bare, old = avro_writer(registry), avro_writer(registry, v=("int", {"default": 1}))
    log.put(old(v=10))
    JOB.write(log.read("avro"), **folders, finish=False)
    log.put(bare())
    JOB.write(log.read("avro"), **folders, finish=False)
    renamed = avro_writer(registry, log.subject, amount=("double", {"aliases": ["v"]}))
    log.put(renamed(amount=0.5), old(v=100))
    JOB.write(log.read("avro"), **folders)
    assert stored_total(folders) == 111.5


def test_messages_that_cannot_be_read_are_bad_rows_in_their_places(log, registry):
    write, listed = avro_writer(registry, v="long"), avro_writer(registry, v={"type": "array", "items": "long"})
    registry.add(record(ts="long", v="long"), log.subject)
    other = registry.add({"type": "object"}, kind="JSON")
    log.put(b"", write(v=1), write(v=500)[:-1], b"\0\0\0\0\x63\2\2", None, listed(v=[1]), other + b"{}", write(v=2))
    result = JOB.replace(on_invalid="reject").run(log.read("avro"))
    assert (result.windows["s"].to_pylist(), result.stats.filtered) == ([3], 1)
    causes = {0: "a schema's id", 2: "ends too soon", 3: "no schema 99", 5: "neither type", 6: "format='json'"}
    reasons = dict(zip(*result.rejected.select(["_offset", "_reason"]).to_pydict().values(), strict=True))
    assert reasons.keys() == causes.keys() and all(causes[offset] in reasons[offset] for offset in causes)


@pytest.mark.parametrize("path", ["schemas/ids", "subjects/money"])
def test_a_registry_that_is_down_makes_no_row_bad(log, registry, path):
    registry.add(money := record("Money", cents="long"), "money")
    frame = registry.add(record(ts="long", v="Money"), references={"Money": "money"})
    log.put(frame + avro(record(ts="long", v=money), {"ts": 1, "v": {"cents": 7}}))
    job = JOB.replace(aggregates={"s": "sum(v.cents)"}, on_invalid="reject")
    registry.failing = {path}
    with pytest.raises(InputError, match="registry cannot be read") as caught:
        job.run(log.read("avro"))
    registry.failing = set()
    assert total(log.read("avro"), job) == 7 and "hush" not in str(caught.value)


def test_a_registry_that_serves_only_ids_is_warned_of(log, registry):
    log.put(avro_writer(registry, log.subject, v="long")(v=7))
    registry.failing = {"subjects"}
    with pytest.warns(FloodmarkWarning, match="not the subject's latest"):
        assert total(log.read("avro")) == 7


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_what_confluents_serializers_write(topic, registry, format, in_header):
    client = SchemaRegistryClient({"url": f"http://127.0.0.1:{registry.server_port}"})
    settings = {"subject.name.strategy.type": "TOPIC"}
    settings |= {"schema.id.serializer": header_schema_id_serializer} if in_header else {}
    moment = datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC)
    if format == "avro":
        schema = record(v="long", ts={"type": "long", "logicalType": "timestamp-millis"})
        serialize, make = AvroSerializer(client, json.dumps(schema), conf=settings), dict
    else:
        text = """import "google/protobuf/timestamp.proto"; message First {}
            message Outer { message Other {} message Event { int64 v = 1; google.protobuf.Timestamp ts = 2; } }"""
        file = protobuf.parse(Registered("protobuf", proto(text), {}))
        make = GetMessageClass(file.pool.FindMessageTypeByName("shop.Outer.Event"))
        serialize = ProtobufSerializer(make, client, settings)
    for value in (0, 5):  # In Avro, the payload for 0 begins as a frame would.
        context = SerializationContext(topic.name, "value", [("trace", b"x")])
        topic.send([(0, 0, serialize(make(v=value, ts=moment), context), None, context.headers)])
    job = Job(time="ts", window="tumbling(1s)", aggregates={"all": "collect(v)"})
    (row,) = job.run(topic.source(format=format, config=registry.config)).windows.to_pylist()
    assert (row["window_start"], row["all"]) == (moment, [0, 5])


def test_protobuf_fields_are_known_by_their_numbers(log, registry):
    bare = proto_writer(registry, "message Event { int64 ts = 1; }")
    old = proto_writer(registry, "message Event { int64 ts = 1; int32 amount = 2; }")
    new = proto_writer(registry, "message Event { int64 ts = 1; int32 v = 2; optional int32 tip = 3; }", log.subject)
    log.put(old(amount=10), bare(), new(v=5), new(tip=0), new(v=1)[:-1], new() + b"\x7b" * 500_000)
    aggregates = {name: f"collect({name})" for name in ("v", "amount")} | {"tips": "count(tip)"}
    result = JOB.replace(aggregates=aggregates, on_invalid="reject").run(log.read("protobuf"))
    assert result.windows.select(list(aggregates)).to_pylist() == [
        {"v": [10, 0, 5, 0], "amount": [10, 0, 5, 0], "tips": 1}
    ]
    assert result.rejected["_offset"].to_pylist() == [4, 5]


def test_protobuf_with_a_reference_and_nested_types(log, registry):
    money = proto("message Money { sint64 cents = 1; }")
    text = proto("""import "money.proto"; enum Kind { NONE = 0; SALE = 1; }
        message Event { int64 ts = 1; Money v = 2; Kind kind = 3; map<string, string> tags = 4; Event parent = 5; }""")
    registry.add(money, "money", "PROTOBUF")
    frame = registry.add(text, log.subject, "PROTOBUF", {"money.proto": "money"})
    file = protobuf.parse(Registered("protobuf", text, {"money.proto": Registered("protobuf", money, {})}))
    event = GetMessageClass(file.message_types_by_name["Event"])(ts=1, v={"cents": -3}, kind=1, tags={"shop": "a"})
    log.put(frame + b"\0" + event.SerializeToString(), frame + b"\0\x08\1")
    job = JOB.replace(key=["kind", "tags.shop"], aggregates={"s": "sum(v.cents)"})
    windows = job.run(log.read("protobuf")).windows.sort_by("kind").drop_columns(["window_start", "window_end"])
    assert [list(row.values()) for row in windows.to_pylist()] == [["NONE", None, None], ["SALE", "a", -3]]


def test_json_in_a_frame_needs_no_registry(log):
    guid = b"\1" + uuid.UUID(int=10).bytes
    log.put(b'\0\0\0\0\n{"ts": 1, "v": 1}', guid + b'{"ts": 1, "v": 2}', b'{"ts": 1, "v": 4}')
    assert total(log.source()) == 7


def test_a_json_schema_gives_the_types_and_the_fields_that_no_message_has(log, registry):
    registry.add({"$defs": {"Id": {"type": ["string", "null"]}}}, "common", "JSON")
    user = {"oneOf": [{"type": "null"}, {"properties": {"id": {"$ref": "common.json#/$defs/Id"}}}]}
    fields = {"ts": {"type": "integer"}, "v": {"type": "number"}, "user": {"$ref": "#/$defs/User"}}
    frame = registry.add({"properties": fields, "$defs": {"User": user}}, None, "JSON", {"common.json": "common"})
    log.put(frame + b'{"ts": 1, "v": 1}')
    windows = JOB.replace(key="user.id").run(log.read("json")).windows
    assert (windows["user.id"].type, windows["s"].type) == (pa.string(), pa.float64())


@pytest.mark.parametrize(
    ("format", "message", "advice"),
    [
        ("json", b"\0\0\0\0\1\2\4", "format='avro'"),
        ("json", b"\0\0\0\0\1\0\x08\1", "format='protobuf'"),
        ("json", b"\x08\1\x12\1a", "Protobuf with no schema's id"),
        ("json", gzip.compress(b"{}", mtime=0), "gzip"),
        ("avro", b'{"ts": 1}', "format='json'"),
        ("avro", b"1,2", "CSV"),
        ("protobuf", b"\0\0\0\0\1\2\4", "format='avro'"),
    ],
    ids=range(7),
)
def test_a_message_in_another_format_names_the_likely_one(log, registry, format, message, advice):
    registry.add(record(ts="long", v="long"))
    log.put(message)
    with pytest.raises(InputError, match=advice):
        JOB.run(log.read(format))


def test_json_fields_that_come_late_or_widen(log):
    log.send(events(0, *[1] * 7, v=1) + events(0, 1, v=1.5, tip=5, user={"id": "a"}))
    job = JOB.replace(key="user.id", aggregates={"s": "sum(v)", "tips": "sum(tip)"})
    windows = job.run(log.source()).windows.sort_by("s").select(["user.id", "s", "tips"])
    assert windows.to_pydict() == {"user.id": ["a", None], "s": [1.5, 7], "tips": [5, None]}
    with pytest.raises(InputError, match="no column 'absent'"):
        JOB.replace(key="absent").run(log.source())


@pytest.mark.parametrize("format", ["json", "avro"])
def test_a_growing_topic_may_lack_a_column_at_first(log, registry, folders, format):
    job = JOB.replace(aggregates={"s": "sum(order.amount)"})
    log.put(avro_writer(registry)() if format == "avro" else {"ts": 1})
    with pytest.warns(FloodmarkWarning, match="null until"):
        job.write(log.read(format), **folders, finish=False)
    write = avro_writer(registry, order=record("Order", amount="long")) if format == "avro" else dict
    log.put(write(ts=1, order={"amount": 5}))
    job.write(log.read(format), **folders)
    assert stored_total(folders) == 5


def test_a_run_from_format_2_keeps_its_structs_for_maps():
    tags = pa.array([[("a", 1), ("b", 2)], None], pa.map_(pa.string(), pa.int64()))
    batch = pa.record_batch({"tags": tags, "id": [str(uuid.UUID(int=1)), None]})
    earlier = pa.schema({"tags": pa.struct({"a": pa.int64()}), "id": pa.uuid()})
    converted = as_in_format_2(lambda _: batch, earlier, None)
    assert converted.to_pylist() == [{"tags": {"a": 1}, "id": uuid.UUID(int=1)}, {"tags": None, "id": None}]


@pytest.mark.parametrize("frame", [b"\0\xff\0\0\0", b"\1" + bytes(16)], ids=["id", "guid"])
def test_a_frame_for_which_the_registry_has_no_path_makes_a_bad_row(log, registry, frame):
    registry.knows_guids, job = False, JOB.replace(on_invalid="reject")
    log.put(frame + b"\2\2", avro_writer(registry, v="long")(v=7))
    result = job.run(log.read("avro"))
    assert (result.windows["s"].to_pylist(), result.rejected["_offset"].to_pylist()) == ([7], [0])
    registry.config["schema.registry.url"] += "/mistaken"
    with pytest.raises(InputError, match="registry cannot be read"):
        job.run(log.read("avro", end={0: 1}))


def test_a_protobuf_schema_that_nests_too_deeply_is_refused(log, registry):
    chain = "".join(f"message M{level} {{ M{level + 1} v = 1; }}" for level in range(600))
    text = proto(f"message Event {{ int64 ts = 1; M0 v = 2; }} {chain} message M600 {{}}")
    log.put(registry.add(text, kind="PROTOBUF") + b"\0\x08\1")
    with pytest.raises(InputError, match="nests too deeply"):
        JOB.run(log.read("protobuf"))


def test_a_batch_with_very_many_frames_is_not_read_once_for_each(monkeypatch):
    passes, starts_with, rng = [], pc.starts_with, random.Random(0)
    monkeypatch.setattr(pc, "starts_with", lambda *given: passes.append(1) or starts_with(*given))
    ids = [*(b"\0" + bytes([0, 0, 0, each]) for each in range(20)), b"\1" + bytes(16), b"\1" + bytes(15) + b"\1"]
    indexes, expected, messages = {b"\0": (0,), b"\2\2": (1,), b"\4\2\0": (1, 0), b"\x7e": None}, {}, []
    for row in range(400):
        id, written, payload = rng.choice(ids), rng.choice(list(indexes)), rng.randbytes(rng.randrange(3))
        messages.append(id + written + payload)
        if indexes[written] is not None:
            expected.setdefault((id, indexes[written]), []).append((row, payload))
    groups = list(by_frame(large_binary(*messages), has_indexes=True))
    found = {each.frame: list(zip(each.rows, each.payloads.to_pylist(), strict=True)) for each in groups}
    assert found == expected and len(passes) < 10 < len(groups) == len(found)
