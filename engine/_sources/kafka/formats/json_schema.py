"""Finds the types that a JSON Schema declares."""

import json
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from engine._sources.kafka.formats.registry import Registered

_TYPES: dict[str, pa.DataType] = {
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "string": pa.string(),
}
_MOST_STEPS = 10_000
"""References may form a cycle, so the search for one field takes at most this many steps."""


def declared_type(schemas: Sequence[Registered], path: Sequence[str]) -> pa.DataType | None:
    """Return the type of the field at `path`. It is null if they declare no single one, and None if not the field."""
    declarations = list(_declarations(schemas, path))
    if not declarations:
        return None
    listed = (each.get("type") for each in declarations)
    names = {str(name) for types in listed for name in (types if isinstance(types, list) else [types])}
    names -= {"None", "null"}
    if names == {"integer", "number"}:
        return pa.float64()
    return _TYPES.get(names.pop(), pa.null()) if len(names) == 1 else pa.null()


def _declarations(schemas: Sequence[Registered], path: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield each subschema that applies to the field, through references and the keywords that combine schemas."""
    pending = [(each, document := json.loads(each.text), document, 0) for each in schemas]
    for _ in range(_MOST_STEPS):
        if not pending:
            return
        schema, document, node, depth = pending.pop()
        if not isinstance(node, dict):
            continue
        if depth == len(path):
            yield node
        elif isinstance(properties := node.get("properties"), dict):
            pending.append((schema, document, properties.get(path[depth]), depth + 1))
        for keyword in ("oneOf", "anyOf", "allOf"):
            if isinstance(choices := node.get(keyword), list):
                pending += [(schema, document, each, depth) for each in choices]
        if isinstance(reference := node.get("$ref"), str):
            name, _, pointer = reference.partition("#")
            if name in schema.references:
                schema, document = schema.references[name], json.loads(schema.references[name].text)
            elif name:
                continue
            pending.append((schema, document, _pointed_at(document, pointer), depth))


def _pointed_at(document: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        document = document.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(document, dict) else None
    return document
