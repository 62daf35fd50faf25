"""This module fills in a page's template. Every value is escaped, except the charts, which are `Markup`."""

import os
from pathlib import Path

import jinja2

from engine._api import wording
from engine._errors import JobError
from engine._write.disk import replacing

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("engine._lab.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["count"] = wording.count


def write_page(path: str | os.PathLike[str], template: str, **values: object) -> None:
    """Render `template`, a file in `templates/` that extends `base.html.j2`, and write it atomically to `path`."""
    page = _TEMPLATES.get_template(template).render(values)
    try:
        with replacing(Path(path)) as file:
            file.write(page.encode(errors="replace"))
    except OSError as error:
        raise JobError(f"Cannot write the report {os.fspath(path)}: {error.strerror}. Check the path.") from None
