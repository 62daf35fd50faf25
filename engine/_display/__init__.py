"""This package shows results as text, HTML and charts. A module that draws needs matplotlib, which is optional."""

import importlib.util

from engine._errors import JobError


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def require_extra(subject: str = "A report") -> None:
    missing = [name for name in ("jinja2", "matplotlib") if importlib.util.find_spec(name) is None]
    if missing:
        raise JobError(
            f"{subject} needs {' and '.join(missing)}. In the project's folder, run: pip install '.[report]'"
        )
