"""Turns the attributes of users' own strategies and aggregates into stable text and JSON, without pickling."""

import base64
from collections import deque
from collections.abc import Mapping, Set
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import UUID

import numpy as np

from engine._spec.quantities import Duration, Instant

_PLAIN = (type(None), bool, int, float, str)
_PRINTABLE = (bytes, complex, date, time, timedelta, tzinfo, Decimal, Fraction, Enum, PurePath, UUID, np.dtype, range)
_DEEPEST = 8


def set_attributes(target: object, /, **values: object) -> None:
    """Set attributes, even on a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(target, name, value)


def attributes_of(source: object) -> dict[str, Any]:
    slots = [name for kind in type(source).__mro__ for name in vars(kind).get("__slots__", ())]
    in_slots = {name: getattr(source, name) for name in slots if not name.startswith("__") and hasattr(source, name)}
    return in_slots | dict(getattr(source, "__dict__", {}))


def stable_text(value: object, depth: int = 0) -> str:
    """Return a `repr` that is the same in every process: it has no addresses, and no order that follows a hash."""
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, (Duration, Instant, np.generic, *_PLAIN, *_PRINTABLE)):
        return f"{type(value).__name__}({str(value)!r})" if not isinstance(value, bytes) else repr(value)
    if depth > _DEEPEST:
        return "..."
    if isinstance(value, np.ndarray):
        return f"array({stable_text(value.tolist(), depth + 1)}, {value.dtype})"
    if isinstance(value, Mapping):
        pairs = (f"{stable_text(name, depth + 1)}: {stable_text(item, depth + 1)}" for name, item in value.items())
        return "{" + ", ".join(sorted(pairs)) + "}"
    if isinstance(value, Set):
        return "{" + ", ".join(sorted(stable_text(item, depth + 1) for item in value)) + "}"
    if isinstance(value, list | tuple | deque):
        return "[" + ", ".join(stable_text(item, depth + 1) for item in value) + "]"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    inside = (f"{name}={stable_text(item, depth + 1)}" for name, item in sorted(attributes_of(value).items()))
    return f"{type(value).__name__}({', '.join(inside)})"


def functions_within(value: object, depth: int = 0) -> list[object]:
    """Return the code of the functions that `stable_text` only names, and the text of all that they are bound to."""
    if depth > _DEEPEST or isinstance(value, (*_PLAIN, *_PRINTABLE, type, ModuleType)):
        return []
    found: list[object] = []
    if isinstance(value, FunctionType):
        bound = [value.__defaults__, value.__kwdefaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
        found, value = [_instructions(value.__code__), stable_text(bound)], bound
    elif isinstance(value, partial):
        found, value = [stable_text([value.func, value.args, value.keywords])], [value.func, value.args, value.keywords]
    elif not isinstance(value, list | tuple | deque):
        named = value if isinstance(value, Mapping) else attributes_of(value)
        value = [named[name] for name in sorted(named, key=stable_text)]
    return found + [each for item in value for each in functions_within(item, depth + 1)]


def _instructions(code: CodeType) -> object:
    """Return what identifies a function's code, leaving out its file and line numbers."""
    constants = [_instructions(each) if isinstance(each, CodeType) else repr(each) for each in code.co_consts]
    return code.co_code, code.co_names, constants


def to_json(value: object) -> Any:
    """Return JSON from which `from_json` rebuilds an equal value of the same type. Raise TypeError if there is none."""
    if type(value) in _PLAIN:
        return value
    if type(value) is list:
        return [to_json(item) for item in value]
    if type(value) is tuple:
        return {"tuple": [to_json(item) for item in value]}
    if type(value) is dict:
        return {"dict": [[to_json(name), to_json(item)] for name, item in value.items()]}
    if type(value) is timedelta:
        return {"timedelta": value // timedelta(microseconds=1)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        array = np.asarray(value)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]}
    raise TypeError(f"a {type(value).__name__}")


def from_json(saved: Any) -> Any:
    if isinstance(saved, list):
        return [from_json(item) for item in saved]
    if not isinstance(saved, dict):
        return saved
    ((kind, content),) = saved.items()
    if kind == "tuple":
        return tuple(from_json(content))
    if kind == "dict":
        return dict(from_json(content))
    if kind == "timedelta":
        return timedelta(microseconds=content)
    dtype, shape, data = content
    array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
    return array if kind == "array" else array[()]
