"""The examples in the manual, the docstrings and the notebook run and print what they show, and nothing is left out."""

import inspect
import os
import re
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import floodmark
import floodmark.metrics
from engine._spec.joins import SIDE_OPTION_NAMES
from tests.examples import BLOCK, run_examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = {"floodmark": floodmark} | {
    f"floodmark.{name}": getattr(floodmark, name)
    for name in ("windows", "watermarks", "aggregates", "sinks", "testing", "metrics")
}
PUBLIC = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in MODULES.items()
    for name in module.__all__
    if callable(getattr(module, name))
}


def name_of(page):
    return str(page.relative_to(ROOT))


def has_examples(text):
    return any(block["language"] == "python" or block["shown"] for block in BLOCK.finditer(text))


@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page.read_text("utf-8"))], ids=name_of)
def test_the_examples_of_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples(page.read_text("utf-8"), str(page))


@pytest.mark.parametrize("name", [name for name, each in PUBLIC.items() if has_examples(inspect.getdoc(each) or "")])
def test_the_example_in_a_docstring(name):
    assert run_examples(inspect.getdoc(PUBLIC[name]), name)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_within_the_project_lead_somewhere(page):
    """`make docs` checks the anchors of the site's pages too."""
    prose = re.sub(r"^```.*?^```$|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_class_and_method_has_a_docstring():
    missing = [
        name for name, each in PUBLIC.items() if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")
    ]
    for name, kind in PUBLIC.items():
        members = inspect.getmembers(kind, lambda each: inspect.isroutine(each) or isinstance(each, property))
        missing += [f"{name}.{own}" for own, each in members if own[0] != "_" and not inspect.getdoc(each)]
    assert missing == []


@pytest.mark.parametrize("name", ["Job", "Job.run", "Join", "Files", "Kafka", "Lookup", "Stats", "Flow.rolling"])
def test_every_option_is_explained(name):
    kind, _, method = name.partition(".")
    explained = getattr(getattr(floodmark, kind), method) if method else getattr(floodmark, kind)
    options = set(inspect.signature(explained).parameters) - {"self", "others"}
    assert set(re.findall(r"^    (\w+): ", inspect.getdoc(explained), re.MULTILINE)) == options


def test_a_side_names_its_options():
    assert [name for name in SIDE_OPTION_NAMES if f"`{name}`" not in floodmark.Side.__doc__] == []


def test_the_reference_has_every_public_name():
    listed = {
        name for page in (ROOT / "docs/api").glob("*.md") for name in re.findall(r"^::: (.*)", page.read_text(), re.M)
    }
    assert [name for name in PUBLIC if name not in listed and name.rpartition(".")[0] not in listed] == []


def test_the_notebook_runs_and_shows_its_results(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    notebook = nbformat.read(ROOT / "examples/first_steps.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    shown = [set(output.get("data", ())) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("text/html" in kinds for kinds in shown) == 6
    assert sum("image/png" in kinds for kinds in shown) == 1
