"""This module fills in a page's template. Every value is escaped, except the charts, which are marked as safe."""

import os
from pathlib import Path

from engine._api import wording
from engine._errors import JobError
from engine._write.disk import replacing


def write_page(path: str | os.PathLike[str], template: str, **values: object) -> None:
    """Render `template`, a file in `templates/` that extends `base.html.j2`, and write it atomically to `path`."""
    import jinja2  # A notebook draws the pages' charts without it.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("engine._lab.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["count"] = wording.count
    page = templates.get_template(template).render(values)
    try:
        with replacing(Path(path)) as file:
            file.write(page.encode(errors="replace"))
    except OSError as error:
        raise JobError(f"Cannot write the report {os.fspath(path)}: {error.strerror}. Check the path.") from None
