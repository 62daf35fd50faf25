"""This package shows results as text, HTML and charts. Call `require_extra` before importing a module that draws."""

import importlib.util

from engine._errors import JobError


def require_extra(subject: str = "A report") -> None:
    missing = [name for name in ("jinja2", "matplotlib") if importlib.util.find_spec(name) is None]
    if missing:
        raise JobError(
            f"{subject} needs {' and '.join(missing)}. In the project's folder, run: pip install '.[report]'"
        )
