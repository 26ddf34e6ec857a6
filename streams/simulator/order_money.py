"""Generates a simulated order's prices, and the decisions that later change the order's money."""

from collections.abc import Iterator, Set
from random import Random

from ...schemas.lifecycle.effects import ResourceState
from ...schemas.messages.decision import ADJUST, AMEND, CASH, REFUND
from ...schemas.messages.terms import COURIER, CUSTOMER, MERCHANT, PLATFORM

type JsonDecision = dict[str, object]
"""A decision, or some of its fields, in the JSON representation."""
type LedgerActions = Set[str] | None
"""The ledger actions that a namespace accepts. None if it has outcome version 1, and no charges."""

CURRENCY = "EUR"
_UNIT_PRICES = {"ramen": 1250, "gyoza": 650, "pizza": 1100, "falafel": 720, "lemonade": 300}
_TAX_PERCENT = 7
# The probabilities per order.
_CASH_PROBABILITY, _REPEATED_SKU_PROBABILITY, _AMENDMENT_PROBABILITY = 0.1, 0.15, 0.08
_CLOSING_CHARGE_PROBABILITY, _LATE_TIP_PROBABILITY = 0.3, 0.06
_REFUND_PROBABILITY, _CHARGEBACK_PROBABILITY = 0.03, 0.02


class OrderMoney:
    def __init__(
        self, rng: Random, ledger_actions: LedgerActions, *, has_couriers: bool, allows_cash: bool
    ) -> None:
        self._rng, self._has_couriers = rng, has_couriers
        self._has_charges, self._actions = ledger_actions is not None, ledger_actions or set()
        skus = rng.sample(sorted(_UNIT_PRICES), rng.randint(1, 3))
        if self._has_charges and rng.random() < _REPEATED_SKU_PROBABILITY:
            skus.append(skus[0])
        self._items = [(sku, rng.randint(1, 3)) for sku in skus]
        self.is_cash = self._has_charges and allows_cash and rng.random() < _CASH_PROBABILITY
        self._needs_amendment = AMEND in self._actions and rng.random() < _AMENDMENT_PROBABILITY

    def generate_terms(self) -> JsonDecision:
        terms: JsonDecision = {
            "currency": CURRENCY,
            **self._build_basket(self._items),
            "delivery_fee": 299 if self._has_couriers else 0,
            "service_fee": 99,
            "tip": self._rng.choice((0, 100, 250)),
            "discount": self._rng.choice((0, 0, 0, 200)),
        }
        if self._has_charges:
            charges = [_build_charge("commission", MERCHANT, PLATFORM, rate_bps=2500)]
            if self._has_couriers:
                charges.append(_build_charge("courier_pay", PLATFORM, COURIER, amount=150))
            terms["charges"] = charges
        return terms | {"payment_method": CASH} if self.is_cash else terms

    def pop_amendment(self, resources: ResourceState) -> JsonDecision | None:
        """Returns the fields of the order's only AMEND, at the first call where one is legal."""
        if not self._needs_amendment or resources.payment_status != "authorized":
            return None
        self._needs_amendment = False
        # Keep the first line, which `build_fulfilment` names.
        substitute = self._rng.choice(sorted(_UNIT_PRICES)), self._rng.randint(1, 3)
        return self._build_basket([self._items[0], substitute])

    def build_fulfilment(self) -> JsonDecision:
        # A repeated sku is ambiguous, but the id of the first line is always its sku.
        field = "line_id" if self._has_charges else "sku"
        return {"fulfilled": [{field: self._items[0][0], "quantity": 1}]}

    def generate_closing_charges(self, resources: ResourceState) -> JsonDecision:
        """Returns the optional fields of an edge that releases the hold and ends the order."""
        if not self._has_charges or self._rng.random() >= _CLOSING_CHARGE_PROBABILITY:
            return {}
        # A cash order has no hold from which to capture a fee.
        payer = PLATFORM if self.is_cash else CUSTOMER
        charges = [_build_charge("cancellation_fee", payer, MERCHANT, rate_bps=2000)]
        if resources.delivery not in (None, "proposed"):
            charges.append(_build_charge("courier_pay", PLATFORM, COURIER, amount=150))
        return {"charges": charges}

    def generate_corrections(
        self, resources: ResourceState, captured: int
    ) -> Iterator[tuple[str, JsonDecision]]:
        """Yields the action and fields of each decision that follows the order's last edge."""
        if not captured:
            return
        can_charge_card = ADJUST in self._actions and not self.is_cash
        if can_charge_card and self._rng.random() < _LATE_TIP_PROBABILITY:
            payee = COURIER if resources.delivery else MERCHANT
            yield ADJUST, {"charges": [_build_charge("late_tip", CUSTOMER, payee, amount=200)]}
        if self._rng.random() < _REFUND_PROBABILITY:
            yield REFUND, {"amount": min(150, captured), "payer": MERCHANT}
        elif can_charge_card and self._rng.random() < _CHARGEBACK_PROBABILITY:
            charges = [
                _build_charge("chargeback", MERCHANT, CUSTOMER, amount=captured),
                _build_charge("chargeback_fee", MERCHANT, PLATFORM, amount=1500),
            ]
            yield ADJUST, {"charges": charges, "external": True}

    def _build_basket(self, items: list[tuple[str, int]]) -> JsonDecision:
        """Returns the lines of the (sku, quantity) `items`, and their tax."""
        lines: list[JsonDecision] = [
            {"sku": sku, "quantity": quantity, "unit_price": _UNIT_PRICES[sku]}
            for sku, quantity in items
        ]
        if not self._has_charges:
            return {"lines": lines}
        for line in lines[1:]:
            if line["sku"] == lines[0]["sku"]:
                line["options"] = "packed separately"
        goods = sum(_UNIT_PRICES[sku] * quantity for sku, quantity in items)
        return {"lines": lines, "tax": goods * _TAX_PERCENT // 100}


def _build_charge(code: str, payer: str, payee: str, **price: int) -> JsonDecision:
    return {"code": code, "payer": payer, "payee": payee, **price}
