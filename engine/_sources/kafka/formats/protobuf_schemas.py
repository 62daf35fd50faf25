"""Turns a registry's Protobuf schemas into descriptors."""

import base64
import importlib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from engine._sources.kafka.formats.registry import Registered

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
    except ValueError:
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


def message_at(file: Any, indexes: Sequence[int]) -> Any:
    """Return the message type that a frame's indexes lead to."""
    types, names = FileDescriptorProto.FromString(file.serialized_pb).message_type, [file.package]
    for index in indexes:
        if index >= len(types):
            raise ValueError(f"it has no message type at the indexes {list(indexes)}.")
        names.append(types[index].name)
        types = types[index].nested_type
    return file.pool.FindMessageTypeByName(".".join(filter(None, names)))
