"""Defines `Engine`, which runs the rules and the policies in memory on a simulated clock."""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import RLock
from typing import Self, TypedDict, Unpack, cast

from ...projector.rules import ledger, model
from ...schemas.codecs.json_decision import read_time
from ...schemas.codecs.records import decode_record
from ...schemas.errors import InputError, OrderlaneError
from ...schemas.lifecycle.catalog import add_lifecycle_file, get_cached_catalog, get_shipped_catalog
from ...schemas.lifecycle.parser import read_lifecycle_file, read_shipped_lifecycle
from ...schemas.lifecycle_check import check_lifecycle
from ...schemas.messages.builders import DecisionLike
from ...schemas.messages.control import RULES_VERSION, Configuration
from ...schemas.messages.decision import DEFAULT_LIFECYCLE, DEFAULT_TENANT, Decision
from ...schemas.messages.terms import CHARGE_ACCOUNTS, COURIER, MERCHANT
from ...schemas.outcome import APPLIED, Outcome, Posting, Status
from ...schemas.times import LATEST, format_timestamp, to_datetime
from ..consumer.handlers import Handler
from ..policies.dispatch import DEFAULT_LEAD_SECONDS
from ..policies.matching import Choose, Cost
from ..policies.selection import create_policies
from ..producer.validation import DecisionValidator
from . import views
from .event_loops import run_in_thread
from .outcomes import OutcomeLog
from .receipt import EngineReceipt
from .runner import MAX_ROUNDS, Runner
from .store import Store
from .subscriber import Subscriber

DEFAULT_START_TIME = datetime(2027, 1, 4, 12, tzinfo=UTC)

_ACCOUNTS = (*CHARGE_ACCOUNTS, ledger.HOLD_ACCOUNT, ledger.CLEARING_ACCOUNT, ledger.PAYOUT_ACCOUNT)


class Duration(TypedDict, total=False):
    """The keyword arguments of `timedelta`."""

    weeks: float
    days: float
    hours: float
    minutes: float
    seconds: float
    milliseconds: float
    microseconds: float


class Engine:
    """A namespace in memory, with the methods of `Client`. The clock moves only on request.

    `lifecycles` are files or shipped names, which are added to `food` as by `init --lifecycle`.
    `timers`, `dispatch` and `settle` enable the policies. `dispatch` can be a `choose` function.
    `cost` and `lead_seconds` are the options of dispatch, and `cost` also enables dispatch.

    Each call returns after the policies and the handlers have finished reacting, and raises any
    exception of a handler, `choose` or `cost`.
    """

    def __init__(
        self,
        lifecycles: Iterable[str | Path] = (),
        *,
        timers: bool = False,
        dispatch: bool | Choose = False,
        cost: Cost | None = None,
        lead_seconds: float = DEFAULT_LEAD_SECONDS,
        settle: bool = False,
        start_time: datetime = DEFAULT_START_TIME,
    ) -> None:
        policies = create_policies(
            timers=timers,
            dispatch=dispatch,
            settle=settle,
            cost=cost,
            lead_seconds=lead_seconds,
            raise_errors=True,
        )
        self._store = Store(Configuration(1, _read_lifecycles(lifecycles), RULES_VERSION))
        self._runner = Runner(self._store, policies, read_time("start_time", start_time))
        self._validator = DecisionValidator(
            get_shipped_catalog(), "decision", partial=True, active_catalog=self._store.catalog
        )
        self._subscribers: list[Subscriber] = []
        self._lock = RLock()
        """Handlers run without this lock, because a handler may submit from another thread."""
        self.outcomes: Sequence[Outcome] = OutcomeLog(self._runner.outcome_facts)
        """Every outcome so far, in order, including those of the policies' decisions."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    @property
    def now(self) -> datetime:
        return to_datetime(self._runner.now)

    @property
    def failure(self) -> Exception | None:
        """Returns the exception of the rules that stopped this engine, or None."""
        return self._runner.failure

    def submit(self, decision: DecisionLike, *, connection: None = None) -> EngineReceipt:
        """Validates `decision` as `Client.submit` does, and processes the decision at `now`."""
        return self._submit_decisions([self._validate_decision(decision)], connection)[0]

    def submit_all(
        self, decisions: Iterable[DecisionLike], *, connection: None = None
    ) -> list[EngineReceipt]:
        """Processes `decisions` before any policy or handler reacts, or none if one is invalid."""
        return self._submit_decisions(self._validate_decisions(decisions), connection)

    async def submit_async(self, decision: DecisionLike) -> EngineReceipt:
        """Runs `submit` without blocking the event loop while the handlers run."""
        return (await self._submit_decisions_async([self._validate_decision(decision)]))[0]

    async def submit_all_async(self, decisions: Iterable[DecisionLike]) -> list[EngineReceipt]:
        return await self._submit_decisions_async(self._validate_decisions(decisions))

    def flush(self, timeout: float | None = None) -> int:
        """Returns the number of unsent decisions, which is always 0."""
        return 0

    def close(self, timeout: float | None = None) -> int:
        """Returns 0. The engine stays usable, so a test can continue after its service closes."""
        return 0

    async def flush_async(self, timeout: float | None = None) -> int:
        return self.flush(timeout)

    async def close_async(self, timeout: float | None = None) -> int:
        return self.close(timeout)

    def subscribe(self, handler: Handler, *, statuses: Collection[Status] = (APPLIED,)) -> None:
        """Calls `handler` with each later outcome that `orderlane.streams.subscribe` would pass.

        If `handler` raises, the next `submit` or `advance` calls `handler` with that outcome again.
        """
        self._subscribers.append(Subscriber(self.outcomes, handler, statuses))

    def advance(self, **duration: Unpack[Duration]) -> None:
        """Moves the clock by `timedelta(**duration)`. See `advance_to`."""
        micros = timedelta(**duration) // timedelta(microseconds=1)
        if not 0 <= micros <= LATEST - self._runner.now:
            raise InputError(f"duration must be 0 or more and end by year 9999, got {duration}")
        self._run_until(self._runner.now + micros)

    def advance_to(self, time: datetime) -> None:
        """Moves the clock to `time`. Timers, waits and dispatch act at their own due times."""
        if (end_time := read_time("time", time)) < self._runner.now:
            now = format_timestamp(self._runner.now)
            raise InputError(f"time is {format_timestamp(end_time)}, expected {now} or later")
        self._run_until(end_time)

    async def advance_async(self, **duration: Unpack[Duration]) -> None:
        await run_in_thread(lambda: self.advance(**duration))

    async def advance_to_async(self, time: datetime) -> None:
        await run_in_thread(lambda: self.advance_to(time))

    def get_order(self, order_id: str, *, lane: str, tenant: str = DEFAULT_TENANT) -> views.Order:
        """Returns a snapshot of the order. Raises `InputError` if the order does not exist."""
        with self._lock:
            return views.read_order(self._store, self._find_order(tenant, lane, order_id))

    def list_orders(self) -> list[views.Order]:
        """Returns a snapshot of every order, oldest first."""
        with self._lock:
            orders = sorted(self._store.orders_by_key.items())
            return [views.read_order(self._store, order) for _, order in orders]

    def list_overdue_orders(self) -> list[views.OverdueOrder]:
        """Returns the orders that have exceeded their state's `overdue_seconds`, worst first."""
        with self._lock:
            return views.read_overdue_orders(self._store, self._runner.now)

    def list_postings(
        self, order_id: str, *, lane: str, tenant: str = DEFAULT_TENANT
    ) -> list[Posting]:
        """Returns the order's ledger entries in order. A payout's entries are in its outcome."""
        with self._lock:
            facts = self._store.facts_by_order[self._find_order(tenant, lane, order_id).order_key]
            return [posting for fact in facts for posting in ledger.list_postings(fact)]

    def get_balance(
        self,
        account: str,
        party: str | None = None,
        *,
        lane: str,
        currency: str,
        tenant: str = DEFAULT_TENANT,
    ) -> int:
        """Returns the sum of an account's postings, without those of historical orders.

        `party` is the id of a merchant or a courier. The other accounts have one balance per lane.
        """
        if account not in _ACCOUNTS:
            raise InputError(f"account is {account!r}, expected one of {', '.join(_ACCOUNTS)}")
        if (party is None) == (account in (MERCHANT, COURIER)):
            expected = f"the {account}'s id" if party is None else "None"
            raise InputError(f"party is {party!r}, expected {expected} for account {account!r}")
        if (stored_lane := self._store.partition.lanes.get((tenant, lane))) is None:
            return 0
        key = stored_lane, account, party, currency.upper(), False
        return self._store.balances.get(key, [0])[0]

    def list_balances(self) -> list[views.Balance]:
        """Returns the balance of every merchant and courier that has postings."""
        with self._lock:
            return views.read_balances(self._store)

    def _find_order(self, tenant: str, lane: str, order_id: str) -> model.Order:
        stored_lane = self._store.partition.lanes.get((tenant, lane))
        if stored_lane and (order := stored_lane.orders.get(order_id)):
            return order
        raise InputError(f"order {order_id!r} does not exist in tenant {tenant!r}, lane {lane!r}")

    def _validate_decision(self, decision: DecisionLike) -> Decision:
        return self._validator.validate(None, decision, self._runner.now)[0]

    def _validate_decisions(self, decisions: Iterable[DecisionLike]) -> list[Decision]:
        records = self._validator.validate_submission(decisions, self._runner.now)
        return [cast(Decision, decode_record(value)) for _, value, _ in records]

    def _submit_decisions(
        self, decisions: list[Decision], connection: object
    ) -> list[EngineReceipt]:
        if connection is not None:
            raise InputError("connection must be None: the engine cannot join a transaction")
        receipts, must_deliver = self._process_decisions(decisions)
        if must_deliver:
            self._deliver_outcomes()
        return receipts

    async def _submit_decisions_async(self, decisions: list[Decision]) -> list[EngineReceipt]:
        # Processing stays on the event loop, so that concurrent submissions keep their call order.
        receipts, must_deliver = self._process_decisions(decisions)
        if must_deliver:
            await run_in_thread(self._deliver_outcomes)
        return receipts

    def _process_decisions(self, decisions: list[Decision]) -> tuple[list[EngineReceipt], bool]:
        """Returns the receipts, and whether the caller must deliver the outcomes to handlers."""
        with self._lock:
            facts = self._runner.process_decisions(decisions)
            self._runner.run_policies()
            # If a handler is running, its caller delivers these outcomes after the handler returns.
            subscribers = self._subscribers
            must_deliver = bool(subscribers) and not any(item.is_busy for item in subscribers)
        return [EngineReceipt(fact, self._store, self._wait_until) for fact in facts], must_deliver

    def _wait_until(self, condition: Callable[[], bool], timeout: float | None) -> None:
        end_time = LATEST if timeout is None else min(self._runner.now + timeout * 1e6, LATEST)
        self._run_until(round(end_time), condition)

    def _run_until(self, end_time: int, condition: Callable[[], bool] = lambda: False) -> None:
        self._deliver_outcomes()
        with self._lock:
            self._runner.schedule_sweeps(end_time)
        while not condition():
            with self._lock:
                self._runner.advance_to_next_event(end_time)
            self._deliver_outcomes()
            if self._runner.now >= end_time:
                return

    def _deliver_outcomes(self) -> None:
        """Calls the handlers until they have handled every outcome, including those they cause."""
        for _ in range(MAX_ROUNDS):
            if not sum(subscriber.handle_outcomes() for subscriber in self._subscribers):
                return
        problem = f"the handlers still submit decisions after {MAX_ROUNDS:,} rounds"
        action = self.outcomes[-1].action
        raise OrderlaneError(f"{problem}; check for a handler that reacts to its own {action}")


def _read_lifecycles(sources: Iterable[str | Path]) -> tuple[str, ...]:
    if isinstance(sources, str | Path):
        raise InputError(f"lifecycles must be a list, such as [{str(sources)!r}]")
    files: tuple[str, ...] = (read_shipped_lifecycle(DEFAULT_LIFECYCLE),)
    for file in map(read_lifecycle_file, sources):
        check_lifecycle(file)
        check_lifecycle(file, get_cached_catalog(files))
        files = add_lifecycle_file(files, file)
    return files
