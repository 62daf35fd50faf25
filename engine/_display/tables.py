"""Renders the first rows of a table, as HTML for notebooks or as text. Every value is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

import pyarrow as pa

from engine._arrow.types import Scalar, is_number

_ROWS_SHOWN = 10
_LONGEST_CELL = 200


def _row(cells: Iterable[object], tag: str) -> str:
    texts = (escape(str(cell)[:_LONGEST_CELL]) for cell in cells)
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{text}</{tag}>' for text in texts) + "</tr>"


def fields_html(title: str, fields: Mapping[str, object]) -> str:
    return f"<p><b>{escape(title)}</b></p><table>{''.join(_row(pair, 'td') for pair in fields.items())}</table>"


def table_html(title: str, table: pa.Table) -> str:
    head = table.slice(0, _ROWS_SHOWN)
    rows = "".join(_row(map(_cell, row), "td") for row in zip(*head.columns, strict=True))
    shown = f", the first {len(head)} of {len(table):,}" if len(head) < len(table) else ""
    return f"<p><b>{escape(title)}</b>{shown}</p><table>{_row(table.column_names, 'th')}{rows}</table>"


def figures_html(headings: Sequence[str], rows: Iterable[Sequence[str]], marked: int | None = None) -> str:
    """Return a whole table in which each row has a name and then figures. The row at `marked` is bold."""

    def line(cells: Sequence[str], tag: str, weight: str = "") -> str:
        name, *figures = map(escape, cells)
        opening = f'<{tag} style="white-space: {"normal" if tag == "th" else "nowrap"}; text-align:'
        rest = "".join(f'{opening} right">{each}</{tag}>' for each in figures)
        return f'<tr{weight}>{opening} left">{name}</{tag}>{rest}</tr>'

    body = "".join(line(row, "td", ' style="font-weight: bold"' if at == marked else "") for at, row in enumerate(rows))
    return (
        f'<div style="overflow-x: auto"><table><thead>{line(headings, "th")}</thead><tbody>{body}</tbody></table></div>'
    )


def heading_html(text: str, level: int = 4) -> str:
    return f"<h{level}>{escape(text)}</h{level}>"


def without_math(parts: Iterable[str]) -> str:
    """Join parts of HTML in an element within which a notebook does not typeset text between dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def table_text(table: pa.Table) -> str:
    head = table.slice(0, _ROWS_SHOWN)
    columns = []
    for field, values in zip(head.schema, head.columns, strict=True):
        cells = [_printable(each) for each in (field.name, *map(_cell, values))]
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if is_number(field.type) else cell.ljust(width) for cell in cells])
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    if len(head) < len(table):
        lines.append(f"... and {len(table) - len(head):,} more")
    return "\n".join(lines)


def _printable(value: object) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value)[:_LONGEST_CELL])


def lines_html(lines: Iterable[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines)


def text_html(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def _cell(value: Scalar) -> object:
    try:
        return "null" if (plain := value.as_py()) is None else plain
    except (OverflowError, ValueError):  # Python's own types cannot hold this time.
        return getattr(value, "value", "...")
