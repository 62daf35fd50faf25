"""Lists the public names, signatures and flags."""

import dataclasses
import importlib
import inspect
import json

import typer

from engine._cli import app

MODULES = ("engine", *(f"engine.{name}" for name in ("aggregates", "metrics", "testing", "watermarks", "windows")))
# Nothing exports these, but public attributes hold them.
REACHED = {"Profile": ("Diagnosis", "profile"), "Duration": ("Job", "allowed_lateness")}


def _parameters(function):
    """Each with its kind and, if it has one, its default."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_") and each.name != "unknown"
    ]


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("engine")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    members = {}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = inspect.getattr_static(kind, name, None)
        members[name] = _parameters(getattr(kind, name)) if inspect.isroutine(member) else None
    return members


def _class(name, kind):
    made_by_users = not issubclass(kind, BaseException) and kind.__name__ not in ("Stream", "JoinStream")
    found = {name: _parameters(kind) if made_by_users else None}
    return found | {f"{name}.{member}": signature for member, signature in _members(kind).items()}


def names():
    """Each public name, with its parameters if it can be called."""
    found, engine = {}, importlib.import_module("engine")
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                found |= _class(path, value)
            else:
                found[path] = _parameters(value) if callable(value) else None
    for name, (owner, field) in REACHED.items():
        found |= _class(
            name, next(each.type for each in dataclasses.fields(getattr(engine, owner)) if each.name == field)
        )
    return found


def flags():
    """Each command's flags and arguments, with whether they take a value and can be repeated."""
    group = typer.main.get_command(app)
    return {
        f"{name} {spelling}": {"switch": bool(getattr(each, "is_flag", False)), "many": bool(each.multiple)}
        for name, command in {"floodmark": group, **group.commands}.items()
        for each in command.params
        for spelling in each.opts
    }


def as_json():
    sections = {"names": names(), "flags": flags()}
    lines = {
        title: ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in section.items())
        for title, section in sections.items()
    }
    return "{" + ",\n".join(f'"{title}": {{\n{text}\n}}' for title, text in lines.items()) + "}\n"
