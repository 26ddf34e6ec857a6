"""Tests how user text is escaped for a page, a terminal and a CSV."""

import pytest

from orderlane.cli.render import escape_csv_cell, format_plain_text


def encode_tags(text):
    return "".join(chr(0xE0000 + ord(letter)) for letter in f"{text}\x7f")


@pytest.mark.parametrize(
    "text",
    [
        "\U0001f468\u200d\U0001f469\u200d\U0001f467",
        "\U0001f469\U0001f3fd\u200d\U0001f373",
        "\U0001f3f3\ufe0f\u200d\U0001f308",
        "\U0001f3c3\u200d\u2640\ufe0f",
        "1\ufe0f\u20e3",
        f"\U0001f3f4{encode_tags('gbsct')}",
        "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645",
        "\u0915\u094d\u200d\u0937",
        "\u0d28\u0d4d\u200d",
        "\u845b\U000e0100",
    ],
)
def test_joiners_and_selectors_that_affect_a_glyph_are_kept(text):
    assert format_plain_text(text) == text
    assert format_plain_text(f"\x1b{text}\u202e") == rf"\x1b{text}\u202e"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\u200db\u200cc\u200bd", r"a\u200db\u200cc\u200bd"),
        ("\u200d\U0001f469\u200d", "\\u200d\U0001f469\\u200d"),
        ("\u0645\u200c\u200c\u0645", "\u0645\\u200c\\u200c\u0645"),
        ("a\ufe0f1\ufe0f", r"a\ufe0f1\ufe0f"),
        ("\u2764\ufe0f\ufe01", "\u2764\ufe0f\\ufe01"),
        (f"\U0001f3f4{encode_tags('a')}", "\U0001f3f4\\U000e0061\\U000e007f"),
        ("\u3164\u2066\u200f", r"\u3164\u2066\u200f"),
    ],
)
def test_characters_that_hide_or_reorder_text_are_escaped(text, expected):
    assert format_plain_text(text) == expected


def test_csv_text_that_a_spreadsheet_would_convert_gets_an_apostrophe():
    cells = [
        *("007", "42", "1E5", "1.5e-3", "12345678901234567890", "1,000", "(5)", "5%", "$5", " 7"),
        *("1-2", "1/2", "12:30", "3 pm", "MAR1", "1-Sept", "2025-03-01", "2025-03-01T10:00:00"),
        *("TRUE", "false", "#N/A", "=1+1", " @a", "\uff1d1", "'007"),
    ]
    assert [escape_csv_cell(cell) for cell in cells] == [f"'{cell}" for cell in cells]


def test_other_csv_cells_are_unchanged():
    cells = [
        *("o-7", "7b", "e5", "may", "true-1", "", "550e8400-e29b-41d4-a716-446655440000"),
        *("2025-03-01T00:00:00Z", "2025-03-01T00:00:00+01:00", -5, True, None),
    ]
    assert [escape_csv_cell(cell) for cell in cells] == cells
