"""Maps each declared effect to the function that applies it."""

from collections.abc import Callable
from functools import partial

from ....schemas.lifecycle import effects
from ..batch import Batch
from ..model import Fact, Lane, Order
from . import capacity, money

type Handler = Callable[[Batch, Lane, Order, Fact], None]

MONEY_MOVEMENTS: dict[str, Callable[[Order, Fact], None] | None] = {
    effects.HOLD: money.place_hold,
    effects.REQUEST_CAPTURE: None,
    effects.RETRY_CAPTURE: None,
    effects.CAPTURE: money.capture_total,
    effects.CAPTURE_FULFILLED: money.capture_fulfilled,
    effects.SETTLE: money.settle_order,
    effects.RELEASE_HOLD: money.release_hold,
    effects.REVERSE_HOLD: money.release_hold,
}
"""The movement of each payment effect, or None if the effect only changes `payment_status`."""


def build_effect_handler(name: str, effect: effects.Effect) -> Handler | None:
    """Returns the handler of `effect`, or None if `effect` changes no resource.

    Raises `KeyError` if a payment effect is not in `MONEY_MOVEMENTS`.
    """
    if effect.resource is None:
        return None
    if effect.resource == "merchant_slot":
        return partial(capacity.set_merchant_slot, effect.target)
    if effect.resource == "delivery":
        return partial(capacity.set_delivery, effect.target)
    move_money, payment_status = MONEY_MOVEMENTS[name], effect.target

    def apply_payment_effect(batch: Batch, lane: Lane, order: Order, fact: Fact) -> None:
        order.payment_status = payment_status
        if move_money:
            move_money(order, fact)

    return apply_payment_effect


HANDLERS = {name: build_effect_handler(name, effect) for name, effect in effects.EFFECTS.items()}
