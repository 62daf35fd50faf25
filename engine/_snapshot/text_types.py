"""Carries the settled types of text over from format 2, and through an upgrade of the job."""

from collections.abc import Collection
from typing import Any

from engine._plan.plan import Plan
from engine._spec.formulas import owner_of


def conventions_from_2(conventions: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had one set of types for aggregates and another for expressions, and none for any other text.

    That other text has been accumulated as text, so such a run settles no further types.
    """
    rest = dict(conventions)
    meanings, operands = rest.pop("meanings", {}), rest.pop("operands", {})
    types = {name: [meaning, True, False, None] for name, meaning in operands.items()}
    for name, meaning in meanings.items():
        is_time = meaning == "time column"
        types[name] = [operands.get(name) if is_time else meaning, False, is_time, None]
    return rest | {"text_types": types, "settles_text": False}


def upgraded_text_types(conventions: dict[str, Any], fresh: Plan | None, young: Collection[str]) -> dict[str, Any]:
    """Add the types that a `fresh` plan has settled. Only the `young` aggregates have accumulated nothing so far."""
    if fresh is None:
        return dict(conventions["text_types"])
    taken = {each for name, call in fresh.calls.items() if owner_of(name) not in young for each in call.columns}
    found = fresh.conventions.to_json()["text_types"]
    return {name: type for name, type in found.items() if name not in taken} | dict(conventions["text_types"])
