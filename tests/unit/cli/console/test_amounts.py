"""Tests that the amounts in a rejection's detail are shown in major units."""

import pytest

from orderlane.cli.console.amounts import format_detail

RELEASE_0_1_REFUND = "It refunds 9000, and 399 is left of the 3399 captured."


@pytest.mark.parametrize(
    ("detail", "currency", "expected"),
    [
        (
            RELEASE_0_1_REFUND,
            "EUR",
            "It refunds 90.00 EUR, and 3.99 EUR is left of the 33.99 EUR captured.",
        ),
        (
            RELEASE_0_1_REFUND,
            "JPY",
            "It refunds 9,000 JPY, and 399 JPY is left of the 3,399 JPY captured.",
        ),
        (
            "discount is 900; it can be at most the goods, 500.",
            None,
            "discount is 900 minor units; it can be at most the goods, 500 minor units.",
        ),
        (
            "Amount 5000 exceeds the KWD balance -1 of merchant 'm 100'.",
            None,
            "Amount 5.000 KWD exceeds the KWD balance \u22120.001 KWD of merchant 'm 100'.",
        ),
        (
            "lines[0].unit_price is -5; the value must be 0 to 10^15.",
            "EUR",
            "lines[0].unit_price is \u22120.05 EUR; "
            "the value must be 0.00 EUR to 10,000,000,000,000.00 EUR.",
        ),
        (
            "The lines of order '12' do not sum to goods=300.",
            "EUR",
            "The lines of order '12' do not sum to goods=3.00 EUR.",
        ),
    ],
)
def test_amounts_are_converted(detail, currency, expected):
    assert format_detail({"detail": detail}, currency) == expected


def test_other_numbers_and_guard_messages_are_unchanged():
    for row in (
        {"detail": "lines[0].quantity is -5; the value must be 0 to 10^15.", "reason": "invalid"},
        {"detail": RELEASE_0_1_REFUND, "reason": "guard_failed"},
    ):
        assert format_detail(row, "EUR") == row["detail"]
