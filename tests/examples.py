"""Runs the examples of a page or a docstring, and compares what they print with the `text` block after each.

Every `python` block runs, and the blocks of one text share a namespace. An `sh` block runs only if it shows its output.

    python -P tests/examples.py README.md docs/tutorial.md    # runs those pages on the installed package
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

BLOCK = re.compile(
    r"^(?P<indent> *)```(?P<language>python|sh)\n(?P<code>(?:(?!```).)*?)^\1```$"
    r"(?:\n\n\1```text\n(?P<shown>.*?)^\1```$)?",
    re.MULTILINE | re.DOTALL,
)


def run_examples(text, name):
    """Run the examples in the current folder, and return their number."""
    # Dataclasses and pickle look a class's module up by name.
    module = sys.modules["example"] = types.ModuleType("example")
    blocks = [block for block in BLOCK.finditer(text) if block["language"] == "python" or block["shown"] is not None]
    for block in blocks:
        line, code = text.count("\n", 0, block.start("code")), textwrap.dedent(block["code"])
        if block["language"] == "sh":
            printed = _run_in_shell(code)
        else:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile("\n" * line + code, name, "exec"), vars(module))
            printed = output.getvalue()
        shown = textwrap.dedent(block["shown"] or "")
        assert [each.rstrip() for each in printed.splitlines()] == shown.splitlines(), f"{name}:{line}:\n{printed}"
    return len(blocks)


def _run_in_shell(code):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(["sh", "-ec", code], env=os.environ | {"PATH": path}, **options).stdout


if __name__ == "__main__":
    import tempfile

    import engine
    import floodmark

    root = Path(__file__).resolve().parents[1]
    assert Path(engine.__file__).resolve().parent != root / "engine", "This is the checkout, not an installed package."
    assert floodmark.Job is engine.Job
    for page in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print(page, run_examples((root / page).read_text("utf-8"), page))
