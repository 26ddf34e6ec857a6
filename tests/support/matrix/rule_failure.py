"""Injects a bug into the rules. Run as a module, this is the CLI with that bug."""

from orderlane.cli.main import main
from orderlane.projector.rules import operations
from orderlane.projector.rules.batch import copy_order_state

FAILURE_TRIGGER = {"expires_at": "2999-01-01T00:00:00Z"}


def inject_rule_failure(patch, tenants):
    """Makes the rules raise after the effects, for `FAILURE_TRIGGER` decisions of `tenants`."""

    def copy_state_or_raise(fact, order):
        if fact.tenant in tenants and fact.decision.expires_at:
            raise ZeroDivisionError("a bug in the rules")
        copy_order_state(fact, order)

    patch(operations, "copy_order_state", copy_state_or_raise)


if __name__ == "__main__":
    inject_rule_failure(setattr, {"default", "second"})
    main()
