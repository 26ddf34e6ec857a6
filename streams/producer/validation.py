"""Validates and encodes the input of `send` and `submit`."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache

import msgspec

from ...schemas.codecs.json_decision import parse_decision
from ...schemas.codecs.records import encode_decision
from ...schemas.errors import InputError, InvalidDecision, OrderlaneError, UnavailableError
from ...schemas.lifecycle.catalog import Catalog, get_cached_catalog
from ...schemas.lifecycle.effects import EFFECTS
from ...schemas.messages.builders import Submit, Transition, TypedDecision
from ...schemas.messages.control import LEDGER_RULES_VERSION, RULES_VERSION
from ...schemas.messages.currencies import is_iso_currency
from ...schemas.messages.decision import ADJUST, NO_DETAILS, Decision
from ...schemas.messages.validation import check_limits, check_size
lazy from ..kafka.cluster import Cluster
lazy from ..kafka.configuration import read_producer_configuration
lazy from ..settings import Settings
lazy from .outcome_version import describe_required_upgrade

MAX_ERRORS = 20
MAX_SUBMIT_DECISIONS = 100_000
MAX_SUBMIT_BYTES = 64 * 1024 * 1024

type EncodedDecision = tuple[str, bytes, str]
"""The elements are the lane, the encoded value and the operation id."""

_PROBE_TIMEOUT_SECONDS = 2
_RETRY_INTERVAL_SECONDS = 30
_EDGE_DETAIL_FIELDS = frozenset(
    field for effect in EFFECTS.values() for field in (effect.field, *effect.optional_fields)
)

log = logging.getLogger("orderlane")


class DecisionValidator:
    def __init__(
        self,
        catalog: Catalog,
        label: str,
        *,
        partial: bool = False,
        settings: Settings | None = None,
        active_catalog: Catalog | None = None,
        rules_version: int = RULES_VERSION,
    ) -> None:
        """`label` precedes input numbers in messages: "line" or "decision".

        If `partial` is set, `catalog` can lack active lifecycles, and their currencies are read
        from `active_catalog` or the cluster in `settings`. With neither, any currency is accepted.
        A decision that needs newer rules than `rules_version` is invalid.
        """
        self._catalog, self._is_partial = catalog, partial
        self._currencies = settings and CurrencyLookup(settings)
        self._active_catalog = active_catalog if partial else catalog
        self._location_label, self._rules_version = label, rules_version
        self._warnings: set[str] = set()
        self.max_wait_seconds = 0

    def validate_and_encode(
        self, input_number: int | None, value: object, now: int | None = None
    ) -> EncodedDecision:
        decision, encoded_value = self.validate(input_number, value, now)
        return decision.lane, encoded_value, decision.operation_id

    def validate(
        self, input_number: int | None, value: object, now: int | None = None
    ) -> tuple[Decision, bytes]:
        """Returns the decision and its Avro value, or raises `InvalidDecision`.

        `at` defaults to `now`.
        """
        try:
            try:
                decision = parse_decision(value, self._rules_version)
            except InvalidDecision:
                self._check_newer_fields(value)
                raise
            if self._rules_version < LEDGER_RULES_VERSION:
                self._check_outcome_version(decision)
            check_limits(decision, self._rules_version)
            try:
                schema = self._catalog.check_action_fields(decision, partial=self._is_partial)
                is_known_action = schema is not None
            except InvalidDecision as error:
                if not (is_known_action := self._can_be_custom_edge(value, decision)):
                    raise
                message = f"{error}, unless a lifecycle has an edge named {decision.action}"
                self._log_warning(input_number, message)
            if not (is_known_action or self._is_partial):
                raise InvalidDecision(self._describe_unknown_action(decision.action))
            details = decision.details or NO_DETAILS
            if details.currency and not is_iso_currency(details.currency):
                # A decision with no order, such as a PAYOUT, belongs to no lifecycle.
                lifecycle = details.lifecycle if decision.order_id else None
                self._check_custom_currency(lifecycle, details.currency)
            if decision.at is None:
                decision.at = now
            encoded_value = encode_decision(decision)
            check_size(encoded_value)
        except InvalidDecision as error:
            raise InvalidDecision(self._format_location(input_number) + str(error)) from None
        if not is_known_action and (suggestion := _suggest_action(decision.action, self._catalog)):
            message = f"action is {decision.action!r}; did you mean {suggestion}?"
            self._log_warning(input_number, message)
        identifiers = decision.tenant, decision.lane, decision.operation_id, decision.order_id
        for name in (*identifiers, decision.courier_id, details.merchant_id):
            if name and name != name.strip():
                consequence = f"so it differs from {name.strip()!r}"
                message = f"id {name!r} has surrounding whitespace, {consequence}"
                self._log_warning(input_number, message)
        if decision.wait_seconds:
            self.max_wait_seconds = max(self.max_wait_seconds, decision.wait_seconds)
        return decision, encoded_value

    def validate_all(
        self, values: Iterable[tuple[int, object]], now: int | None = None
    ) -> Iterator[EncodedDecision]:
        """Yields the valid records, then raises one `InputError` with up to `MAX_ERRORS` errors."""
        errors: list[str] = []
        try:
            for input_number, value in values:
                try:
                    yield self.validate_and_encode(input_number, value, now)
                except InputError as error:
                    errors.append(str(error))
                    if len(errors) == MAX_ERRORS:
                        break
        except InputError as error:
            errors.append(str(error))
        if errors:
            raise InputError("\n".join([*errors, "no decision was sent"]))

    def validate_submission(self, decisions: Iterable[object], now: int) -> list[EncodedDecision]:
        """Validates and encodes the argument of `submit_all`, or raises `InputError`."""
        if isinstance(decisions, Mapping | TypedDecision):
            message = f"decisions must be an iterable of decisions, got {type(decisions).__name__}"
            raise InputError(f"{message}; for a single decision, use submit")
        records, byte_count = [], 0
        for record in self.validate_all(enumerate(decisions, 1), now):
            records.append(record)
            byte_count += len(record[1])
            if byte_count > MAX_SUBMIT_BYTES or len(records) > MAX_SUBMIT_DECISIONS:
                raise InputError(
                    f"submit_all accepts at most {MAX_SUBMIT_DECISIONS:,} decisions or "
                    f"{MAX_SUBMIT_BYTES >> 20} MiB, got at least {len(records):,} decisions and "
                    f"{byte_count:,} bytes; split the batch. No decision was stored"
                )
        return records

    def _check_outcome_version(self, decision: Decision) -> None:
        if self._catalog.needs_ledger(decision):
            raise InvalidDecision(describe_required_upgrade(decision))

    def _check_newer_fields(self, value: object) -> None:
        """Explains a parsing error that is due to rules version 1, which has no ledger fields."""
        decision = None
        if self._rules_version == 1:
            with suppress(InvalidDecision):
                decision = parse_decision(value)
        if decision:
            self._check_outcome_version(decision)

    def _can_be_custom_edge(self, value: object, decision: Decision) -> bool:
        """Returns whether `decision` suits an edge that replaces the built-in action of its name.

        A partial catalog lacks such an edge, and reading it from Kafka would block `submit`.
        """
        is_replaceable = self._is_partial and decision.action in self._catalog.ledger_actions
        is_built_in = isinstance(value, TypedDecision) and not isinstance(
            value, Submit | Transition
        )
        if not is_replaceable or is_built_in or decision.order_id is None:
            return False
        details = decision.details or NO_DETAILS
        if details.merchant_id and details.currency and details.lines:
            return True
        if decision.action == ADJUST and details.charges:
            return False
        return _EDGE_DETAIL_FIELDS.issuperset(msgspec.to_builtins(details))

    def _describe_unknown_action(self, action: str) -> str:
        matches = get_close_matches(action, self._catalog.action_schemas_by_name, n=1, cutoff=0.8)
        hint = f"did you mean {matches[0]}?" if matches else "run `orderlane init --lifecycle FILE`"
        return f"action is {action!r}, which no active lifecycle defines; {hint}"

    def _check_custom_currency(self, lifecycle: str | None, code: str) -> None:
        if not self._accepts_currency(lifecycle, code):
            location = f"the lifecycle {lifecycle!r}" if lifecycle else "a lifecycle"
            raise InvalidDecision(
                f"currency is {code!r}, which is not in ISO 4217; use a code such as EUR or JPY, "
                f"or list the code under currencies in {location}"
            )

    def _accepts_currency(self, lifecycle: str | None, code: str) -> bool:
        if self._active_catalog:
            return _lists_currency(self._active_catalog, lifecycle, code)
        return not self._currencies or self._currencies.accepts_currency(lifecycle, code)

    def _log_warning(self, input_number: int | None, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < MAX_ERRORS:
            self._warnings.add(message)
            log.warning("%s%s", self._format_location(input_number), message)

    def _format_location(self, input_number: int | None) -> str:
        return "" if input_number is None else f"{self._location_label} {input_number}: "


@lru_cache(maxsize=256)
def _suggest_action(action: str, catalog: Catalog) -> str | None:
    """Returns the action in `catalog` that is nearly identical to `action`, or None.

    The cutoff is high, because `action` may belong to a custom lifecycle.
    """
    matches = get_close_matches(action, catalog.action_schemas_by_name, n=1, cutoff=0.88)
    return matches[0] if matches else None


def _lists_currency(catalog: Catalog, lifecycle: str | None, code: str) -> bool:
    """Returns whether `lifecycle` lists `code`. None selects any lifecycle, even a replaced one."""
    if lifecycle is None:
        return any(code in version.currencies for version in catalog.versions)
    return catalog.accepts_currency(lifecycle, code)


class CurrencyLookup:
    """Reads custom currencies from Kafka on demand, so that a client starts while Kafka is down."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._catalog: Catalog | None = None
        self._next_attempt_at = 0.0

    def accepts_currency(self, lifecycle: str | None, code: str) -> bool:
        """Returns False only if the current lifecycles in Kafka do not list `code`."""
        if self._catalog and _lists_currency(self._catalog, lifecycle, code):
            return True
        if time.monotonic() < self._next_attempt_at:
            return True
        try:
            self._catalog = catalog = self._fetch_catalog()
        except OrderlaneError as error:
            # Accept `code`: a rejection could lose a valid order, and waiting for Kafka would
            # block the caller's request.
            self._next_attempt_at = time.monotonic() + _RETRY_INTERVAL_SECONDS
            log.warning(
                "currency %s is not in ISO 4217, and the lifecycles cannot be read, so currencies "
                "are accepted unchecked for %d s: %s",
                code,
                _RETRY_INTERVAL_SECONDS,
                error,
            )
            return True
        return _lists_currency(catalog, lifecycle, code)

    def _fetch_catalog(self) -> Catalog:
        cluster = Cluster(self._settings)
        if not cluster.is_serving_topics(_PROBE_TIMEOUT_SECONDS):
            raise UnavailableError(f"namespace {self._settings.namespace!r} is unavailable")
        return get_cached_catalog(read_producer_configuration(cluster).lifecycles)
