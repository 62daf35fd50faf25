"""The shape that docs/design.md describes."""

import ast
import graphlib
import importlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted(path for path in (ROOT / "engine").rglob("*") if path.suffix in (".py", ".pyx", ".pxd"))
PUBLIC = ("aggregates", "metrics", "sinks", "testing", "values", "watermarks", "windows")
LAYERS = {
    "engine": [
        ("__main__", "__init__"),
        PUBLIC,
        *zip(
            (
                "_cli",
                "_lab",
                "_api",
                "_ray",
                "_sinks",
                "_write",
                "_snapshot",
                "_exec",
                "_lowering",
                "_operators",
                "_join",
            )
        ),
        *zip(("_graph", "_run", "_plan", "_sources", "_spec", "_times", "_display", "_arrow", "_core", "_kernels")),
        ("_errors", "_version"),
    ],
    "engine._kernels": [
        ("stages", "rolling", "joins"),
        ("windows", "text", "parquet"),
        ("watermarks", "aggregates"),
        ("keys",),
        ("base",),
    ],
    "engine._lab": [
        ("tune", "samples", "prometheus"),
        ("doctor",),
        ("outcome", "report"),
        ("subjects", "durations"),
        ("stand_ins",),
    ],
}
"""From the top down. Those side by side do not import each other."""


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


MODULES = {name_of(path) for path in SOURCES}


def imports_of(path):
    """Those inside functions too."""
    if path.suffix != ".py":
        return set(re.findall(r"^from (engine[\w.]+) c?import", path.read_text(), re.MULTILINE))
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    names = ((node.module, each.name) for node in nodes for each in node.names if node.module.startswith("engine"))
    choices = (
        (f"{module}.{name}", f"{module}.{name}.__init__", module, f"{module}.__init__") for module, name in names
    )
    return {next(each for each in listed if each in MODULES) for listed in choices}


@pytest.fixture(scope="module")
def graph():
    found = defaultdict(set)
    for path in SOURCES:
        found[name_of(path)] |= imports_of(path) - {name_of(path)}
    return found


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_down(graph, package):
    depth = {name: number for number, layer in enumerate(LAYERS[package]) for name in layer}

    def part(module):
        return module.removeprefix(f"{package}.").partition(".")[0] if module.startswith(f"{package}.") else None

    # Each migration belongs to the layer that reads what it converts, so only the test for cycles holds them.
    pairs = [(module, target) for module, targets in graph.items() for target in targets]
    pairs = [pair for pair in pairs if "_migrations" not in map(part, pair)]
    crossing = [pair for pair in pairs if None not in map(part, pair) and part(pair[0]) != part(pair[1])]
    assert crossing
    assert [pair for pair in crossing if depth[part(pair[0])] >= depth[part(pair[1])]] == []


def test_the_executor_and_its_backends_know_no_operator(graph):
    generic = [module for module in graph if module.startswith(("engine._graph", "engine._exec", "engine._ray"))]
    particular = ("engine._operators", "engine._join", "engine._lowering")
    assert generic
    assert [(module, each) for module in generic for each in graph[module] if each.startswith(particular)] == []


def test_no_imports_form_a_cycle(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_module_reaches_into_the_private_names_of_another():
    allowed, found = {"_core", "_asdict", "_replace", "_fields", "_make"}, []
    for path in (path for path in SOURCES if path.suffix == ".py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        own = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        attributes = (node for node in nodes if isinstance(node, ast.Attribute))
        used = {node.attr for node in attributes if ast.unparse(node.value) not in ("self", "super()")} - own
        used |= {each.name for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names}
        found += [(name_of(path), name) for name in used - allowed if re.match("_[^_]", name)]
    assert found == []


@pytest.mark.parametrize("suffix", ["", *(f".{name}" for name in PUBLIC)])
def test_floodmark_has_the_names_of_engine(suffix):
    alias, module = (importlib.import_module(name + suffix) for name in ("floodmark", "engine"))
    assert alias.__all__ == module.__all__
    assert all(getattr(alias, name) is getattr(module, name) for name in module.__all__ if name not in PUBLIC)
