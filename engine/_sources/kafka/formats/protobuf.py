"""Decodes batches of Protobuf into Arrow with ptars, and gives the fields the names and defaults of the reader."""

import base64
import binascii
import importlib
import re
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import ptars
import pyarrow as pa
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from engine._arrow.arrays import int64_array
from engine._arrow.types import Array
from engine._sources.kafka.formats.framing import large_binary
from engine._sources.kafka.formats.registry import Registered

_CONFIG = ptars.PtarsConfig(
    enum_repr="string", list_nullable=True, map_nullable=True, list_value_nullable=True, map_value_nullable=True
)
_BUILT_IN = re.compile(r"(google/protobuf|google/type|confluent|confluent/types?)/\w+\.proto")
"""A registry knows these files itself, so a schema that imports one has no reference for it."""
_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)["']\s*;""")
_ROOT = "floodmark/root.proto"


def parse(schema: Registered) -> Any:
    """Return the schema's file descriptor. Raise ValueError if the schema is not valid."""
    files, pool = dict[str, Any](), DescriptorPool()
    try:
        _load(_ROOT, schema, files)
        for file in files.values():
            pool.AddSerializedFile(file.SerializeToString())
    except (DecodeError, TypeError, RecursionError) as error:
        raise ValueError(error) from None
    return pool.FindFileByName(_ROOT)


def _load(name: str, schema: Registered, files: dict[str, Any]) -> None:
    """Add a schema to `files`, after those that it imports. A registry may give it serialized or as its source."""
    try:
        file = FileDescriptorProto.FromString(base64.b64decode(schema.text, validate=True))
    except (binascii.Error, ValueError):
        file = None
    for imported in _IMPORT.findall(schema.text) if file is None else file.dependency:
        if not _load_built_in(imported, files) and imported in schema.references and imported not in files:
            _load(imported, schema.references[imported], files)
    files[name] = _compiled(schema.text, files) if file is None else file
    files[name].name = name


def _load_built_in(name: str, files: dict[str, Any]) -> bool:
    if not _BUILT_IN.fullmatch(name):
        return False
    package = "confluent_kafka.schema_registry." if name.startswith("confluent/") else ""
    try:
        module = importlib.import_module(f"{package}{name.removesuffix('.proto').replace('/', '.')}_pb2")
    except ImportError:
        return False
    if name not in files:
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for imported in file.dependency:
            _load_built_in(imported, files)
        files[name] = file
    return True


def _compiled(source: str, imports: dict[str, Any]) -> Any:
    from grpc_tools import protoc

    with tempfile.TemporaryDirectory() as folder:
        own, given, made = (Path(folder, name) for name in ("registered.proto", "imports", "compiled"))
        own.write_text(source, "utf-8")
        given.write_bytes(FileDescriptorSet(file=imports.values()).SerializeToString())
        options = [f"--proto_path={folder}", f"--descriptor_set_in={given}", f"--descriptor_set_out={made}"]
        if protoc.main(["protoc", *options, str(own)]):
            raise ValueError("protoc refuses it")
        return FileDescriptorSet.FromString(made.read_bytes()).file[0]


def decoder(
    writer: Any, indexes: Sequence[int], readers: Sequence[Any], wanted: Collection[str], everything: bool
) -> Callable[[Array], pa.RecordBatch]:
    message, matching = _message_at(writer, indexes), []
    for reader in readers:
        with suppress(KeyError):
            matching.append(reader.pool.FindMessageTypeByName(message.full_name))
    handler, roots = _handler(message), {name.partition(".")[0] for name in wanted}

    def decode(payloads: Array) -> pa.RecordBatch:
        batch = handler.array_to_record_batch(payloads.cast(pa.binary()))
        written = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = _resolved(written, message, matching[0], len(payloads), roots) if matching else written
        # A job may still read a field by a name that only an older schema has.
        for older in matching[1:]:
            if roots.intersection(older.fields_by_name).difference(columns):
                named = _resolved(written, message, older, len(payloads), roots)
                columns |= {name: named[name] for name in named if name in roots and name not in columns}
        return pa.record_batch(columns)

    return decode


def _message_at(file: Any, indexes: Sequence[int]) -> Any:
    types, names = FileDescriptorProto.FromString(file.serialized_pb).message_type, [file.package]
    for index in indexes:
        if index >= len(types):
            raise ValueError(f"it has no message type at the indexes {list(indexes)}.")
        names.append(types[index].name)
        types = types[index].nested_type
    return file.pool.FindMessageTypeByName(".".join(filter(None, names)))


def _handler(message: Any) -> Any:
    return ptars.HandlerPool([message.file], _CONFIG).get_for_message(message)


@lru_cache(maxsize=256)
def _defaults(message: Any) -> Any:
    """Return the row of a message that sets no field."""
    return _handler(message).array_to_record_batch(large_binary(b"").cast(pa.binary()))


def _resolved(
    written: dict[str, Array], writer: Any, reader: Any, count: int, wanted: Collection[str]
) -> dict[str, Array]:
    """Return the reader's fields, and then the writer's that the reader lacks or that are `wanted` by their names."""
    columns, renamed = {}, set()
    for field in reader.fields:
        source = writer.fields_by_name.get(field.name)
        if source is None and (numbered := writer.fields_by_number.get(field.number)) is not None:
            is_alike = (numbered.type, numbered.is_repeated) == (field.type, field.is_repeated)
            if is_alike and numbered.name not in reader.fields_by_name:
                source = numbered
                renamed.add(source.name)
        if source is None:
            columns[field.name] = _defaults(reader)[field.name].take(int64_array(np.zeros(count, np.int64)))
            continue
        column: Any = written[source.name]
        if isinstance(column, pa.StructArray) and field.message_type is not None and column.type.num_fields:
            inner = {each.name: column.field(at) for at, each in enumerate(column.type)}
            inner = _resolved(inner, source.message_type, field.message_type, count, ())
            column = pa.StructArray.from_arrays(list(inner.values()), list(inner), mask=column.is_null())
        columns[field.name] = column
    others = (name for name in written if name not in columns and (name not in renamed or name in wanted))
    return columns | {name: written[name] for name in others}
