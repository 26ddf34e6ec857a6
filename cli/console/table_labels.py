"""Labels a table's cells with their column names, for the stacked layout of narrow screens."""

import re

from markupsafe import Markup

# Regular expressions suffice, because the input is template output in which every `<` is a tag.
_HEADER_CELL = re.compile(r'<th scope="col"[^>]*>(.*?)</th>', re.DOTALL)
_ROW_OR_CELL_TAG = re.compile(r'<(tr|td|th)\b(?! scope="col")([^>]*)>')
_BLANK_CELL = re.compile(r"(<td\b[^>]*>)\s+(?=</td>)")
_COLUMN_SPAN = re.compile(r'colspan="(\d+)"')


def label_cells(table: Markup) -> Markup:
    """Adds `data-label` to each body cell of `table` that spans exactly one column."""
    labels = [Markup(name).striptags() for name in _HEADER_CELL.findall(table)]
    column_index = 0

    def label_cell(tag: re.Match[str]) -> str:
        nonlocal column_index
        name, attributes = tag.groups()
        if name == "tr":
            column_index = 0
            return tag[0]
        span = int(match[1]) if (match := _COLUMN_SPAN.search(attributes)) else 1
        label = labels[column_index] if span == 1 and column_index < len(labels) else ""
        column_index += span
        return f'<{name}{attributes} data-label="{Markup.escape(label)}">' if label else tag[0]

    # The stylesheet hides empty cells, but `:empty` does not match whitespace.
    return Markup(_ROW_OR_CELL_TAG.sub(label_cell, _BLANK_CELL.sub(r"\1", str(table))))
