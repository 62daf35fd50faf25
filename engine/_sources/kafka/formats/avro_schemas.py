"""Avro's schemas, with their names resolved, and the rules by which a writer's type matches a reader's."""

import json
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastavro import parse_schema
from fastavro.schema import SchemaParseException

from engine._sources.kafka.formats.registry import Registered

_NO_DEFAULT = object()
_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}


class AvroField(NamedTuple):
    name: str
    type: "AvroType"
    aliases: Sequence[str]
    default: Any


@dataclass(eq=False)
class AvroType:
    kind: str
    attributes: dict[str, Any] = field(default_factory=dict)
    """The schema's JSON object, with attributes such as `name`, `symbols` and `logicalType`."""
    fields: list[AvroField] = field(default_factory=list)
    inner: list["AvroType"] = field(default_factory=list)
    """The branches of a union, or the one type of an array's items or a map's values."""

    @property
    def name(self) -> str:
        """The name without its namespace, or the kind of a type that has no name."""
        return str(self.attributes.get("name", self.kind) if self.is_named else self.kind).rpartition(".")[2]

    @property
    def is_named(self) -> bool:
        return self.kind in ("record", "enum", "fixed")

    def is_same_as(self, writer: "AvroType") -> bool:
        aliases = (alias.rpartition(".")[2] for alias in self.attributes.get("aliases", ()))
        return self.kind == writer.kind and (writer.name == self.name or writer.name in aliases)

    def reader_of(self, writer: "AvroType") -> "AvroType | None":
        """Return this type, or its branch, if that can read the writer's type, which is no union."""
        branches = self.inner if self.kind == "union" else [self]
        same = (each for each in branches if each.is_same_as(writer))
        wider = (each for each in branches if each.kind in _PROMOTIONS.get(writer.kind, ()))
        return next(same, None) or next(wider, None)


def parse(schema: Registered) -> AvroType:
    """Raise ValueError if the schema is not valid."""
    named: dict[str, Any] = {}

    def checked(each: Registered) -> Any:
        for name, reference in each.references.items():
            if name not in named:
                checked(reference)
        # Registries accept a default of the wrong type, such as null for a string, and writers never use it.
        return parse_schema(json.loads(each.text), named, _ignore_default_error=True)

    try:
        return _linked(checked(schema), named, {})
    except (SchemaParseException, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(error) from None


def _linked(schema: Any, named: dict[str, Any], made: dict[str, AvroType]) -> AvroType:
    if isinstance(schema, list):
        return AvroType("union", inner=[_linked(each, named, made) for each in schema])
    if isinstance(schema, str):
        return AvroType(schema) if schema in _PRIMITIVES else made.get(schema) or _linked(named[schema], named, made)
    type = AvroType("record" if schema["type"] == "error" else schema["type"], schema)
    if type.is_named:
        made[schema["name"]] = type
    if type.kind in ("array", "map"):
        type.inner = [_linked(schema["items" if type.kind == "array" else "values"], named, made)]
    for each in schema["fields"] if type.kind == "record" else ():
        inner = _linked(each["type"], named, made)
        type.fields.append(AvroField(each["name"], inner, each.get("aliases", ()), each.get("default", _NO_DEFAULT)))
    return type


def _long(number: int) -> bytes:
    zigzag, encoded = (number << 1) ^ (number >> 63), b""
    while zigzag > 127:
        zigzag, encoded = zigzag >> 7, encoded + bytes([zigzag & 127 | 128])
    return encoded + bytes([zigzag])


def _counted(count: int, content: bytes) -> bytes:
    return _long(count) + content


def encoded_default(type: AvroType, value: Any) -> bytes:
    """Return the binary encoding of a default, which a schema gives in JSON. Raise ValueError if it does not fit."""
    match type.kind, value:
        case "null", None:
            return b""
        case "boolean", bool():
            return bytes([value])
        case "int" | "long", int() if not isinstance(value, bool) and -(2**63) <= value < 2**63:
            return _long(value)
        case "float" | "double", int() | float() | "NaN" | "Infinity" | "-Infinity":
            return struct.pack("<f" if type.kind == "float" else "<d", float(value))
        case "string" | "bytes", str():
            content = value.encode("utf-8" if type.kind == "string" else "latin-1")
            return _counted(len(content), content)
        case "fixed", str():
            return bytes(value.encode("latin-1"))
        case "enum", str():
            return _long(type.attributes["symbols"].index(value))
        case ("array", []) | ("map", {}) if not value:
            return _long(0)
        case "array", list():
            return _counted(len(value), b"".join(encoded_default(type.inner[0], each) for each in value)) + _long(0)
        case "map", dict():
            key_type, value_type = AvroType("string"), type.inner[0]
            entries = (
                encoded_default(key_type, key) + encoded_default(value_type, each) for key, each in value.items()
            )
            return _counted(len(value), b"".join(entries)) + _long(0)
        case "record", dict():
            return b"".join(encoded_default(each.type, value.get(each.name, each.default)) for each in type.fields)
        case "union", _:
            for number, branch in enumerate(type.inner):
                with suppress(ValueError):
                    return _long(number) + encoded_default(branch, value)
    raise ValueError(f"the default {value!r} is no {type.name}")
