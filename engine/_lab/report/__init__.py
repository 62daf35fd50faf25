"""Self-contained HTML pages. The modules here need the extra `report`: call `require_extra` before importing them."""

import importlib.util

from engine._errors import JobError


def require_extra() -> None:
    missing = [name for name in ("jinja2", "matplotlib") if importlib.util.find_spec(name) is None]
    if missing:
        raise JobError(f"A report needs {' and '.join(missing)}. In the project's folder, run: pip install '.[report]'")
