"""Creates the policies that the arguments of `Policies` and of the test engine enable."""

from ...schemas.errors import InputError
from .dispatch import DEFAULT_LEAD_SECONDS, Dispatch
from .matching import Choose, Cost
from .policy import Policy
from .timers import Settle, Timers


def create_policies(
    *,
    timers: bool = False,
    dispatch: bool | Choose = False,
    settle: bool = False,
    cost: Cost | None = None,
    lead_seconds: float = DEFAULT_LEAD_SECONDS,
    raise_errors: bool = False,
) -> list[Policy]:
    """Returns the enabled policies. `cost` enables dispatch. Raises `InputError`."""
    if not (isinstance(dispatch, bool) or callable(dispatch)):
        raise InputError(f"dispatch must be True, False or a function, got {dispatch!r:.80}")
    choose = dispatch if callable(dispatch) else None
    dispatch_policy = Dispatch(choose, cost, lead_seconds, raise_errors=raise_errors)
    has_dispatch = dispatch is True or dispatch_policy.has_callback
    flags = (Timers(), timers), (dispatch_policy, has_dispatch), (Settle(), settle)
    return [policy for policy, is_enabled in flags if is_enabled]
