"""Defines `EngineReceipt`, which `Engine.submit` returns."""

from collections.abc import Callable, Generator
from typing import Any, cast

from msgspec.structs import replace

from ...projector.rules.model import Fact
from ...schemas.errors import NotKnownYet
from ...schemas.outcome import WAITING, Outcome, Reason, Status
from ..runtime.timeouts import DEFAULT_INACTIVITY_SECONDS
from .event_loops import run_in_thread
from .outcomes import convert_to_outcome
from .store import Store

type WaitUntil = Callable[[Callable[[], bool], float | None], None]
"""Advances the clock until the condition holds, for at most the timeout in seconds."""


class EngineReceipt:
    """Has the methods of `Receipt`, and the decision's current `status`, `reason` and `detail`.

    The three properties follow a waiting decision to its final outcome, and never move the clock.
    """

    __slots__ = ("_first_fact", "_store", "_wait_until")

    def __init__(self, first_fact: Fact, store: Store, wait_until: WaitUntil) -> None:
        self._first_fact, self._store, self._wait_until = first_fact, store, wait_until

    def __repr__(self) -> str:
        fields = f"status={self.status!r}, reason={self.reason!r}, detail={self.detail!r}"
        return f"EngineReceipt({self.operation_id!r}, {fields})"

    def __await__(self) -> Generator[Any, None, Outcome]:
        return self.outcome_async().__await__()

    @property
    def operation_id(self) -> str:
        return self._first_fact.operation_id or ""

    @property
    def status(self) -> Status:
        return cast("Status", self._get_latest_fact().status)

    @property
    def reason(self) -> Reason | None:
        return cast("Reason | None", self._get_latest_fact().reason)

    @property
    def detail(self) -> str:
        return convert_to_outcome(self._get_latest_fact()).detail

    def sent(self, timeout: float | None = DEFAULT_INACTIVITY_SECONDS) -> None:
        """Returns immediately, because `submit` has already processed the decision."""

    def outcome(self, timeout: float | None = DEFAULT_INACTIVITY_SECONDS) -> Outcome:
        """Returns the final outcome. A rejection is returned, not raised.

        While the decision waits, the engine's clock advances for up to `timeout` seconds, as time
        passes for a blocked caller. If the decision still waits, `NotKnownYet` is raised.
        """
        if self.status == WAITING:
            self._wait_until(lambda: self.status != WAITING, timeout)
        if self.status == WAITING:
            problem = f"operation {self.operation_id!r} is still waiting after timeout={timeout} s"
            raise NotKnownYet(f"{problem}: {self.detail}")
        outcome = convert_to_outcome(self._get_latest_fact())
        # The duplicate of a waiting operation shares that operation's final outcome.
        return replace(outcome, duplicate=True) if self._first_fact.duplicate else outcome

    async def sent_async(self, timeout: float | None = DEFAULT_INACTIVITY_SECONDS) -> None:
        self.sent(timeout)

    async def outcome_async(self, timeout: float | None = DEFAULT_INACTIVITY_SECONDS) -> Outcome:
        if self.status == WAITING:
            return await run_in_thread(lambda: self.outcome(timeout))
        return self.outcome(timeout)

    def _get_latest_fact(self) -> Fact:
        fact = self._first_fact
        if fact.status == WAITING:
            return self._store.facts_by_key.get(fact.operation_key, fact)
        return fact
