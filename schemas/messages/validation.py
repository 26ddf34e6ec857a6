"""The limits on a decision's values, which apply to every action and encoding."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from ..errors import InvalidDecision
from ..times import EARLIEST, LATEST
from .control import RULES_VERSION
from .decision import (
    ACTOR_FIELDS,
    CARD,
    CASH,
    PAYERS,
    Charge,
    Decision,
    Details,
    Fulfilled,
    Kind,
    Line,
    find_fields,
)
from .terms import (
    AMOUNT_FIELDS,
    CHARGE_ACCOUNTS,
    FULL_RATE_BPS,
    SHORTHAND_CHARGES,
    extract_terms,
    get_line_ids,
)

MAX_ID_CHARACTERS = 200
MAX_LINES = 500
MAX_CHARGES = 50
MAX_ATTRIBUTES = 50
MAX_OPTIONS_CHARACTERS = 1000
MAX_AMOUNT = 10**15
MAX_WAIT_SECONDS = 24 * 60 * 60
MAX_WAITING = 256
MAX_DECISION_BYTES = 256 * 1024
MAX_PARTITIONS = 4096

CURRENCY_PATTERN = re.compile("[A-Z]{3}")
CODE_PATTERN = re.compile("[a-z0-9_]{1,60}")

_TEXT_FIELDS = find_fields(Details, Kind.TEXT)
_ID_FIELDS = (*find_fields(Details, Kind.ID), "lifecycle")
_NUMBER_FIELDS = find_fields(Details, Kind.MONEY, Kind.COUNT)
_TIME_FIELDS = find_fields(Details, Kind.TIME)


def check_size(value: bytes) -> None:
    if len(value) > MAX_DECISION_BYTES:
        raise InvalidDecision(f"the decision has {len(value):,} bytes; the limit is 256 KiB")


def check_limits(decision: Decision, rules_version: int = RULES_VERSION) -> None:
    """Raises `InvalidDecision` for the first value that is out of bounds."""
    version = decision.expected_version
    _check_repeated_fields(decision.tenant, decision.lane, decision.action, version)
    check_id("operation_id", decision.operation_id)
    if decision.order_id is not None:
        check_id("order_id", decision.order_id)
    if decision.courier_id is not None:
        check_id("courier_id", decision.courier_id)
    if decision.at is not None:
        check_time("at", decision.at)
    if decision.expires_at is not None:
        check_time("expires_at", decision.expires_at)
    if decision.wait_seconds is not None:
        _check_range("wait_seconds", decision.wait_seconds, maximum=MAX_WAIT_SECONDS)
    if decision.metadata and _has_nul(decision.metadata):
        raise InvalidDecision("metadata contains a NUL character; remove the character")
    if decision.details is not None:
        _check_details(decision.details, rules_version)


def to_storable_decision(decision: Decision) -> Decision:
    """Returns the storable fields of an invalid decision, so that its rejection can be recorded."""
    metadata = decision.metadata
    character_count = sum(map(len, metadata)) + sum(map(len, metadata.values()))
    is_storable = character_count + len(metadata) <= MAX_DECISION_BYTES // 4
    return Decision(
        tenant=truncate_text(decision.tenant),
        lane=truncate_text(decision.lane),
        operation_id=truncate_text(decision.operation_id),
        action=truncate_text(decision.action),
        order_id=decision.order_id and truncate_text(decision.order_id),
        metadata=metadata if is_storable and not _has_nul(metadata) else {},
    )


def truncate_text(text: str) -> str:
    if len(text) > MAX_ID_CHARACTERS:
        text = text[:MAX_ID_CHARACTERS] + "…"
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


@lru_cache(maxsize=8192)  # Exceptions are not cached, so every cached key is within the limits.
def _check_repeated_fields(tenant: str, lane: str, action: str, version: int | None) -> None:
    check_id("tenant", tenant)
    check_id("lane", lane)
    check_id("action", action)
    if version is not None:
        _check_range("expected_version", version)


def _check_details(details: Details, rules_version: int) -> None:
    for field in _ID_FIELDS:
        if (text := getattr(details, field)) is not None:
            check_id(field, text)
    for field in _TEXT_FIELDS:
        if text := getattr(details, field):
            check_id(field, text)
    # Only a root edge stores `customer_id`. Elsewhere the field is a guard, like `merchant_id`,
    # and reading "" as absent would disable that guard.
    if details.customer_id is not None and details.currency is None and rules_version > 1:
        check_id("customer_id", details.customer_id)
    if details.amount is not None:
        # A historical payout of 0 records that nothing was paid.
        can_be_zero = details.historical and rules_version > 1
        _check_range("amount", details.amount, minimum=0 if can_be_zero else 1)
    for field in _NUMBER_FIELDS:
        if value := getattr(details, field):
            _check_range(field, value)
    for field in _TIME_FIELDS:
        if timestamp := getattr(details, field):
            check_time(field, timestamp)
    if details.currency is not None and not CURRENCY_PATTERN.fullmatch(details.currency):
        code = truncate_text(repr(details.currency))
        raise InvalidDecision(f"currency must be three capital letters, such as EUR, got {code}")
    if details.payer not in PAYERS:
        payer = truncate_text(repr(details.payer))
        raise InvalidDecision(f"payer must be platform, merchant or courier, got {payer}")
    if details.payment_method not in (CARD, CASH):
        method = truncate_text(repr(details.payment_method))
        raise InvalidDecision(f"payment_method must be card or cash, got {method}")
    if details.actor is not None and details.actor not in ACTOR_FIELDS:
        actor = truncate_text(repr(details.actor))
        raise InvalidDecision(f"actor must be merchant, courier or customer, got {actor}")
    if details.attributes:
        _check_attributes(details.attributes)
    for field in details.zeroed_fields or ():
        if field not in AMOUNT_FIELDS or getattr(details, field):
            problem = f"zeroed_fields has {truncate_text(repr(field))}"
            raise InvalidDecision(f"{problem}; list only amount fields that are 0, such as tip")
    if details.charges:
        _check_items("charges", details.charges, MAX_CHARGES, _check_charge)
        _check_unique("charges", "code", [charge.code for charge in details.charges])
    if details.fulfilled is not None:
        _check_items("fulfilled", details.fulfilled, MAX_LINES, _check_fulfilled)
        _check_unique("fulfilled", "line", [item.line_id or item.sku for item in details.fulfilled])
    if details.lines is not None:
        _check_lines(details, details.lines, rules_version)


def _check_lines(details: Details, lines: list[Line], rules_version: int) -> None:
    if not lines:
        raise InvalidDecision("lines is empty; an order needs at least one line")
    _check_items("lines", lines, MAX_LINES, _check_line)
    terms = extract_terms(details)
    if rules_version == 1:
        _check_unique("lines", "sku", [line.sku for line in lines])
        if terms.discount > terms.goods:
            message = f"discount is {terms.discount}; the maximum is goods={terms.goods}"
            raise InvalidDecision(message)
    else:
        _check_unique("lines", "line_id", get_line_ids(lines))
        if terms.goods > MAX_AMOUNT:
            raise InvalidDecision(f"lines total {terms.goods}; the limit is 10^15")
    # An amendment has no currency, and its total depends on the order's other terms.
    if details.currency is None and rules_version > 1:
        return
    if (total := terms.compute_total()) > MAX_AMOUNT:
        raise InvalidDecision(f"lines and fees total {total}; the limit is 10^15")
    if total < 0:
        raise InvalidDecision(f"total is {total}; reduce the discount or the customer's credits")


def _check_items[Item](
    field: str, items: Sequence[Item], max_count: int, check_item: Callable[[Item], None]
) -> None:
    if len(items) > max_count:
        raise InvalidDecision(f"{field} has {len(items):,} entries; the limit is {max_count}")
    for index, item in enumerate(items):
        try:
            check_item(item)
        except InvalidDecision as error:
            raise InvalidDecision(f"{field}[{index}].{error}") from None


def _check_unique(field: str, key: str, values: Iterable[str]) -> None:
    seen_values = set()
    for value in values:
        if value in seen_values:
            raise InvalidDecision(f"{field} has duplicate {key} {value!r}; each must be unique")
        seen_values.add(value)


def _check_line(line: Line) -> None:
    check_id("sku", line.sku)
    _check_range("quantity", line.quantity, minimum=1)
    _check_range("unit_price", line.unit_price)
    if line.line_id is not None:
        check_id("line_id", line.line_id)
    if line.name:
        check_id("name", line.name)
    if line.options:
        check_id("options", line.options, MAX_OPTIONS_CHARACTERS)


def _check_fulfilled(item: Fulfilled) -> None:
    if item.line_id is not None:
        check_id("line_id", item.line_id)
    elif not item.sku:
        raise InvalidDecision("sku is empty or missing; set sku or line_id")
    if item.sku:
        check_id("sku", item.sku)
    _check_range("quantity", item.quantity or 0)


def _check_charge(charge: Charge) -> None:
    if not CODE_PATTERN.fullmatch(charge.code):
        code = truncate_text(repr(charge.code))
        raise InvalidDecision(f"code must be 1 to 60 of a-z, 0-9 and _, got {code}")
    if charge.code in SHORTHAND_CHARGES:
        raise InvalidDecision(f"code {charge.code} is reserved for a plain field; use another code")
    for field, account in ("payer", charge.payer), ("payee", charge.payee):
        if account not in CHARGE_ACCOUNTS:
            choices, value = ", ".join(CHARGE_ACCOUNTS), truncate_text(repr(account))
            raise InvalidDecision(f"{field} must be one of {choices}, got {value}")
    if charge.payer == charge.payee:
        raise InvalidDecision(f"payee is {charge.payee}, like the payer; use two accounts")
    if (charge.amount is None) == (charge.rate_bps is None):
        problem = "missing" if charge.amount is None else "set beside rate_bps"
        raise InvalidDecision(f"amount is {problem}; set exactly one of amount and rate_bps")
    _check_range("amount", charge.amount or 0)
    _check_range("rate_bps", charge.rate_bps or 0, maximum=FULL_RATE_BPS)


def _check_attributes(attributes: dict[str, str]) -> None:
    if (count := len(attributes)) > MAX_ATTRIBUTES:
        raise InvalidDecision(f"attributes has {count:,} entries; the limit is {MAX_ATTRIBUTES}")
    for name, text in attributes.items():
        check_id("attributes key", name)
        if text:
            check_id(f"attributes[{name!r}]", text)


def check_id(field: str, text: str, max_characters: int = MAX_ID_CHARACTERS) -> None:
    if not text:
        raise InvalidDecision(f"{field} is empty; set a value")
    if len(text) > max_characters:
        message = f"{field} has {len(text):,} characters; the limit is {max_characters:,}"
        raise InvalidDecision(message)
    if "\0" in text:
        raise InvalidDecision(f"{field} contains a NUL character; remove the character")


def _check_range(field: str, value: int, minimum: int = 0, maximum: int = MAX_AMOUNT) -> None:
    if not minimum <= value <= maximum:
        limit = "10^15" if maximum == MAX_AMOUNT else maximum
        message = f"{field} is {truncate_text(str(value))}; the value must be {minimum} to {limit}"
        raise InvalidDecision(message)


def check_time(field: str, micros: int) -> None:
    if not EARLIEST <= micros <= LATEST:
        raise InvalidDecision(
            f"{field} is outside the years 1 to 9999 UTC, got {micros} microseconds"
        )


def _has_nul(metadata: dict[str, str]) -> bool:
    return any("\0" in name or "\0" in text for name, text in metadata.items())
