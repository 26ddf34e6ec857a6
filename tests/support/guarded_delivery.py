"""Builds the shipped `delivery` lifecycle with a `when` expression, and orders for it."""

from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from tests.support.decisions import TERMS, build_decision
from tests.support.lifecycles import apply_replacements, create_rules_with_lifecycles


def create_guarded_rules(edge, expression, message=None):
    header = f"[edges.{edge}]\n"
    keys = f"when = '{expression}'\n" + (f'message = "{message}"\n' if message else "")
    text = apply_replacements(read_shipped_lifecycle("delivery"), (header, header + keys))
    return create_rules_with_lifecycles(text)


def build_order(action="PLACE-ORDER", order_id="o", **fields):
    return build_decision(action, order_id, **TERMS | fields, lifecycle="delivery")
