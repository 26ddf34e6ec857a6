"""Computes what a capture or a closing edge bills, for both the guards and the effects."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ...schemas.errors import InvalidDecision
from ...schemas.messages.decision import Charge, Details, Fulfilled, Line
from ...schemas.messages.terms import Terms, amend_terms, compute_charge_amount, get_line_ids
from .model import Order


def split_nets(terms: Terms) -> tuple[int, tuple[int, ...]]:
    """Returns the customer's total, and the net of each of `SETTLED_ACCOUNTS`."""
    nets = tuple(terms.compute_nets().values())
    return -nets[0], nets[1:]


def compute_closing_terms(order: Order, charges: list[Charge]) -> Terms:
    """Returns terms that have only `charges`, with each rate converted by the order's goods."""
    return Terms(
        charges=[
            replace(charge, amount=compute_charge_amount(charge, order.goods), rate_bps=None)
            for charge in charges
        ]
    )


def compute_fulfilled_terms(terms: Terms, details: Details) -> Terms:
    matches = match_fulfilled_lines(terms.lines or (), details.fulfilled or ())
    goods = sum(line.unit_price * (item.quantity or 0) for item, line in matches if line)
    # The part of the discount that exceeded the goods paid for fees, so that part is kept.
    discount = min(terms.discount, goods + max(0, terms.discount - terms.goods))
    fulfilled_terms = replace(terms, goods=goods, discount=discount, lines=None)
    return amend_terms(fulfilled_terms, details)


def match_fulfilled_lines(
    lines: Sequence[Line], items: Sequence[Fulfilled]
) -> list[tuple[Fulfilled, Line | None]]:
    """Pairs each item with its line, or None. Raises `InvalidDecision` for an ambiguous item."""
    lines_by_id = dict(zip(get_line_ids(lines), lines, strict=True))
    ids_by_sku = defaultdict(list)
    for line_id, line in lines_by_id.items():
        ids_by_sku[line.sku].append(line_id)
    matches, matched_ids = [], set[str]()
    for item in items:
        line_ids = [item.line_id] if item.line_id else ids_by_sku[item.sku]
        if len(line_ids) > 1:
            problem = f"fulfilled names sku {item.sku!r}, which {len(line_ids)} lines have"
            raise InvalidDecision(f"{problem}; set line_id, such as {line_ids[1]!r}")
        matched_line = lines_by_id.get(line_ids[0]) if line_ids else None
        if matched_line and item.sku not in ("", matched_line.sku):
            problem = f"fulfilled has sku {item.sku!r} for line {item.line_id!r}"
            raise InvalidDecision(f"{problem}, expected {matched_line.sku!r}")
        if matched_ids.intersection(line_ids):
            raise InvalidDecision(f"fulfilled names line {line_ids[0]!r} twice; sum the quantities")
        matched_ids.update(line_ids)
        matches.append((item, matched_line))
    return matches
