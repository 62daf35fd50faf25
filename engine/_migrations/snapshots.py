"""Opens a snapshot of any released version, and brings it up to the present one."""

from collections.abc import Mapping
from operator import methodcaller
from typing import Any, TypeAlias

import pyarrow as pa

from engine._arrow.arrays import python_values
from engine._arrow.layouts import laid_out, plain_type
from engine._errors import StateError
from engine._graph.tables import mapped
from engine._migrations.quantiles import with_quantiles_pinned
from engine._snapshot.checks import checked
from engine._snapshot.container import Section, unpack
from engine._snapshot.pages import Pages
from engine._spec.changes import value_of
from engine._spec.joins import SIDES

Contents: TypeAlias = tuple[Any, dict[str, Section]]
"""A header, and the sections by name."""
_PARTS = pa.schema({"snapshot": pa.large_binary()})


def open_snapshot(data: bytes, pages: Pages | None) -> Contents:
    version, header, listed = unpack(data)
    names = header["sections"] if version > 1 else ["input", "time", "windows"][: len(listed)]
    sections = dict(zip(names, listed, strict=True))
    if header.get("paged"):
        if pages is None:
            raise StateError(
                "This snapshot is part of a checkpoint, whose other files it needs. Give its folder to write."
            )
        sections = pages.filled(sections, header["paged"])
    if version == 1 and sections:
        header = _from_1(header, sections)
    if version > 2:
        return header, sections
    return _join_from_2(header, sections, pages) if "parts" in sections else _job_from_2(header, sections)


def _from_1(header: Any, sections: Mapping[str, Section]) -> Any:
    """Convert a header from format 1 to 2: move two counts out of the times, and record the old conventions."""
    time = {name.replace("_lap_", "_sample_"): value for name, value in header["time"].items()}
    counts = header["counts"] | {name: time.pop(name) for name in ("out_of_order", "arrival_backwards")}
    sketch_hash = 1 if any(batch.num_rows for batch in sections["windows"].batches) else 2
    conventions = {"sketch_hash": sketch_hash, "narrows_decimals": False}
    return header | {"conventions": conventions, "time": time, "counts": counts | {"duplicates": 0}}


def _job_from_2(header: Any, sections: dict[str, Section]) -> Contents:
    """Convert a job from format 2, where quantiles took the rank below, and zoneless times could count as UTC."""
    if not sections:
        return header | {"counts": {"emitted": 0}}, sections
    if value_of(header["job"]["emit"]) == "changelog":
        sections = sections | {"windows": with_quantiles_pinned(sections["windows"])}
    changes = {
        "times": {role: reader | {"assumes_utc": True} for role, reader in header["times"].items()},
        "conventions": _conventions_from_2(header["conventions"]),
        "counts": header["counts"] | {"unmatched": 0},
        "may_have_guessed_types": True,
    }
    return header | changes, sections


def _join_from_2(header: Any, sections: Mapping[str, Section], pages: Pages | None) -> Contents:
    """Flatten a join from format 2, which nested a whole snapshot for each side and for the later windows."""
    parts = [part for batch in sections["parts"].batches for part in python_values(checked(_PARTS, (), batch)[0])]
    logs, flat, later = [], dict[str, Section](), None
    for name, part, has_ended in zip(SIDES, parts, header["ended"], strict=False):
        own, own_sections = open_snapshot(part, pages and pages.within(f"{name} "))
        logs.append(own | {"ended": has_ended, "counts": own["counts"] | {"unmatched": header["counts"][name]}})
        flat |= {f"{name} {each}": rows for each, rows in own_sections.items() if each != "windows"}
        if not own_sections:  # A side with no types has no rows, and its section has only stand-ins for types.
            continue
        if header["settled"]:
            flat[name] = sections[name]
        else:
            flat[f"{name} pending"] = _with_time_first(sections[name])
    if len(parts) > len(SIDES):
        later, own_sections = open_snapshot(parts[-1], pages and pages.within("then "))
        flat |= {f"then {each}": rows for each, rows in own_sections.items()} | {"waiting": sections["waiting"]}
        clock = pa.record_batch({"time": pa.array([later["time"]["clock"]], pa.int64())})
        flat["then clock"] = Section(clock.schema, [clock])
    return {
        "job": header["job"],
        "counts": header["counts"],
        "logs": logs,
        "later": later,
        "omits_empty_tables": True,
    }, flat


def _with_time_first(rows: Section) -> Section:
    names = ["time", *rows.schema.names[:-2]]
    return Section(pa.schema(map(rows.schema.field, names)), mapped(methodcaller("select", names), rows.batches))


def in_plain_layouts(section: Section, schema: pa.Schema) -> Section:
    """Convert to `schema` the views and dictionaries that format 2 kept within a join's nested columns."""
    if section.schema == schema or list(map(plain_type, section.schema.types)) != list(map(plain_type, schema.types)):
        return section

    def converted(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = checked(section.schema, section.schema.names, batch).columns
        return pa.RecordBatch.from_arrays(list(map(laid_out, columns, schema.types)), names=section.schema.names)

    return Section(pa.schema(zip(section.schema.names, schema.types, strict=True)), mapped(converted, section.batches))


def _conventions_from_2(conventions: dict[str, Any]) -> dict[str, Any]:
    """Merge format 2's two sets of text types, one for aggregates and one for expressions.

    Any other text has been accumulated as text, so such a run settles no further types.
    """
    rest = dict(conventions)
    meanings, operands = rest.pop("meanings", {}), rest.pop("operands", {})
    types = {name: [meaning, True, False, None] for name, meaning in operands.items()}
    for name, meaning in meanings.items():
        is_time = meaning == "time column"
        types[name] = [operands.get(name) if is_time else meaning, False, is_time, None]
    return rest | {"text_types": types, "settles_text": False}
