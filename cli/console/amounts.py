"""Formats amounts in major units, including the amounts in a stored rejection detail."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from iso4217 import Currency

from ...projector.rules.expression_guard import GUARD_FAILED
from ...schemas.messages.terms import AMOUNT_FIELDS

_AMOUNT_FIELD = rf"(?:\w+\[\d+\]\.)?(?:amount|goods|unit_price|{'|'.join(AMOUNT_FIELDS)})"
# Each `{}` is an amount in minor units. A detail is permanent, so a pattern is never removed.
_DETAIL_TEMPLATES = (
    r"Refund amount {} exceeds the refundable amount {}\.",
    r"Adjusted would be {}; the limit is {}\.",
    r"Amount {} exceeds the (?P<currency>[A-Z]+) balance {} of .*",
    r"The customer's total would be {}\.",
    r"The customer's total {} would exceed [a-z' ]+, {}\.",
    r"The wallet would receive {}, but it has paid {} on this order\.",
    r"The lines of order .* do not sum to goods={}\.",
    r"discount is {}; the maximum is goods={}\..*",
    r"lines (?:and fees )?total {}; the limit is {}\..*",
    r"total is {}; reduce the discount .*",
    _AMOUNT_FIELD + r" is {}; the value must be {} to {}\..*",
    # Release 0.1 stored these details.
    r"It refunds {}, and {} is left of the {} captured\.",
    _AMOUNT_FIELD + r" is {}; it must be {} to {}\..*",
    r"discount is {}; it can be at most the goods, {}\..*",
)
_DETAIL_PATTERNS = [
    re.compile(template.replace("{}", r"(10\^15|-?\d{1,25})"), re.DOTALL)
    for template in _DETAIL_TEMPLATES
]


def format_money(amount: int | None, currency: str | None) -> str:
    """Formats `amount` in major units, without the code of `currency`."""
    if amount is None:
        return ""
    if (exponent := _get_exponent(currency)) is None:
        return f"{amount:,} minor units"
    return f"{Decimal(amount).scaleb(-exponent):,f}".replace("-", "\N{MINUS SIGN}")


def format_detail(row: Mapping[str, Any], currency: str | None = None) -> str:
    """Returns the `detail` of `row`, with each amount in major units of `currency`.

    If `currency` is None or unknown, each amount is labeled as minor units.
    """
    detail: str = row["detail"] or ""
    # The detail of a failed guard is the lifecycle's own text.
    patterns = () if row.get("reason") == GUARD_FAILED else _DETAIL_PATTERNS
    if not (match := next(filter(None, (pattern.fullmatch(detail) for pattern in patterns)), None)):
        return detail
    currency = match.groupdict().get("currency") or currency
    suffix = "" if _get_exponent(currency) is None else f" {currency}"
    for group in range(match.re.groups, 0, -1):
        if group not in match.re.groupindex.values():
            amount = 10**15 if match[group] == "10^15" else int(match[group])
            start, end = match.span(group)
            detail = f"{detail[:start]}{format_money(amount, currency)}{suffix}{detail[end:]}"
    return detail


def _get_exponent(currency: str | None) -> int | None:
    try:
        return Currency(currency).exponent or 0
    except ValueError:
        return None
