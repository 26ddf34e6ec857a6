"""Tests the labels of a table's cells."""

from markupsafe import Markup

from orderlane.cli.console.table_labels import label_cells


def test_cells_are_labelled_by_column_and_spanning_cells_are_skipped():
    header = "".join(f'<th scope="col">{name}</th>' for name in ("A &#34;", "B", "C"))
    body = '<tr><th scope="row">1</th><td>&lt;td&gt;</td></tr>'
    body += '<tr><td colspan="2">2</td><td>\n </td></tr>'
    assert label_cells(Markup(header + body)) == (
        f'{header}<tr><th scope="row" data-label="A &#34;">1</th>'
        '<td data-label="B">&lt;td&gt;</td></tr>'
        '<tr><td colspan="2">2</td><td data-label="C"></td></tr>'
    )
