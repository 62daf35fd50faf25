"""This package writes self-contained HTML pages. Call `require_extra` before importing any of its modules."""

import importlib.util

from engine._errors import JobError


def require_extra() -> None:
    missing = [name for name in ("jinja2", "matplotlib") if importlib.util.find_spec(name) is None]
    if missing:
        raise JobError(f"A report needs {' and '.join(missing)}. In the project's folder, run: pip install '.[report]'")
