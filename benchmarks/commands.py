"""Times each command, its Python call and the documented SQL on a small and a large namespace."""

import json
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

from orderlane import streams
from orderlane.schemas.lifecycle_check import check_lifecycle
from orderlane.streams import Settings
from tests.support.manual import ROOT, extract_code_blocks, read_doc_page

from .harness import ORDERLANE, Harness, encode_workload
from .operations import PROCESS_ARGUMENTS, time_command
from .workload import START_TIME, Decision, Workload

SMALL_WORKLOAD = Workload(orders=100, open_orders=100, lanes=4, merchants=5, couriers=5)

_MAX_RECORDS = 50_000
"""The maximum number of records in a `send --wait` file and in an outbox."""
_REPEAT_SECONDS = 1.5
_SQL_PAGES = "README.md", "docs/tutorial.md", "docs/reference/sql.md"
_FOOD_LIFECYCLE_PATH = ROOT / "schemas/lifecycles/food.toml"
_TENANT = "default"

type Durations = tuple[float | None, float]
"""The seconds for the command as a subprocess, and for the equivalent Python call."""


def build_timing_table(harness: Harness, large_workload: Workload, run_count: int) -> str:
    columns = [
        dict(_measure_commands(harness, workload, run_count))
        for workload in (SMALL_WORKLOAD, large_workload)
    ]
    lines = [("ms", "small: launch", "call", "large: launch", "call")]
    for name in columns[0]:
        durations = [seconds for column in columns for seconds in column.get(name, (None, None))]
        lines.append(
            (name, *("-" if seconds is None else f"{seconds * 1000:,.1f}" for seconds in durations))
        )
    return "\n".join("{:<48}{:>14}{:>10}{:>15}{:>10}".format(*line) for line in lines)


def _measure_commands(
    harness: Harness, workload: Workload, run_count: int
) -> Iterator[tuple[str, Durations]]:
    with harness.create_namespace(encode_workload(workload)) as settings:
        time_command(harness, settings, *PROCESS_ARGUMENTS)
        harness.run_query(settings, "VACUUM ANALYZE {ns}.fact_rows, {ns}.order_rows")
        timer = _CommandTimer(harness, settings, run_count)
        order = next(
            decision
            for decision in workload.generate_decisions()
            if decision["action"] == "F-SUBMIT"
        )
        yield from _measure_read_commands(timer, order, workload is SMALL_WORKLOAD)
        yield from _measure_queries(timer, order)
        yield from _measure_write_commands(timer, workload, order)


class _CommandTimer:
    def __init__(self, harness: Harness, settings: Settings, run_count: int) -> None:
        self.harness, self.settings, self._run_count = harness, settings, run_count

    def time_operation(
        self,
        arguments: list[str],
        call: Callable[..., object],
        prepare: Callable[[], object] = lambda: None,
    ) -> Durations:
        launch = partial(time_command, self.harness, self.settings, *arguments)
        bound_call = partial(call, settings=self.settings)
        return self.time_call(launch, prepare), self.time_call(bound_call, prepare)

    def time_call(
        self, function: Callable[[], object], prepare: Callable[[], object] = lambda: None
    ) -> float:
        """Returns the median duration of `function`. Stops repeating after `_REPEAT_SECONDS`."""
        durations: list[float] = []
        while len(durations) < self._run_count and sum(durations) < _REPEAT_SECONDS:
            prepare()
            start_time = time.monotonic()
            function()
            durations.append(time.monotonic() - start_time)
        return median(durations)


def _measure_read_commands(
    timer: _CommandTimer, order: Decision, is_small: bool
) -> Iterator[tuple[str, Durations]]:
    order_id = order["order_id"]
    yield "show", timer.time_operation(["show", order_id], partial(streams.show, order_id))
    watermark = partial(streams.watermark, _TENANT)
    yield "watermark", timer.time_operation(["watermark", "--tenant", _TENANT], watermark)
    # The `recovery` benchmark times verify, replay and rebuild on the large workload.
    for name in "status", "pending", "dead-letters", "init", "verify", "replay", "rebuild":
        if is_small or name not in ("verify", "replay", "rebuild"):
            yield (name, timer.time_operation([name], getattr(streams, name.replace("-", "_"))))
    yield ("tail --no-follow", timer.time_operation(["tail", "--no-follow"], _read_all_outcomes))
    yield "balances()", (None, timer.time_call(partial(streams.balances, settings=timer.settings)))
    if is_small:
        arguments = ["lifecycle", "check", str(_FOOD_LIFECYCLE_PATH)]
        yield (
            "lifecycle check",
            timer.time_operation(
                arguments, lambda **_: check_lifecycle(_FOOD_LIFECYCLE_PATH.read_text())
            ),
        )


def _read_all_outcomes(settings: Settings) -> None:
    deque(streams.tail(start="earliest", follow=False, settings=settings), 0)


def _measure_queries(timer: _CommandTimer, order: Decision) -> Iterator[tuple[str, Durations]]:
    """Times the documented SQL queries, substituting the workload's ids and dates."""
    replacements = {
        "orderlane.": f"{timer.settings.namespace}.",
        **dict.fromkeys(("'o-1'", "'pizza-1'"), f"'{order['order_id']}'"),
        "'mitte', 'k4'": f"'{order['lane']}', '{order['operation_id']}'",
        "2026-12-01": f"{START_TIME:%Y-%m}-01",
    }
    for name in _SQL_PAGES:
        for number, query in enumerate(extract_code_blocks(read_doc_page(name), "sql"), 1):
            label = f"{Path(name).stem} {number}: {query.splitlines()[0].removeprefix('SELECT ')}"
            for old_text, new_text in replacements.items():
                query = query.replace(old_text, new_text)
            yield (
                label[:47],
                (None, timer.time_call(partial(timer.harness.run_query, timer.settings, query))),
            )


def _measure_write_commands(
    timer: _CommandTimer, workload: Workload, order: Decision
) -> Iterator[tuple[str, Durations]]:
    harness, path = timer.harness, timer.harness.work_directory / "commands.jsonl"
    decisions = list(islice(workload.generate_decisions(), _MAX_RECORDS))

    def write_decision_file() -> None:
        """Writes the decisions with a new tenant, so that they are not duplicates."""
        tenant = {"tenant": uuid.uuid4().hex}
        path.write_text("".join(json.dumps(decision | tenant) + "\n" for decision in decisions))

    def create_open_order() -> None:
        new_order = order | dict.fromkeys(("operation_id", "order_id"), uuid.uuid4().hex)
        streams.send([new_order], wait=True, settings=timer.settings)

    cleanup = partial(streams.cleanup, _TENANT, all=True, confirm=lambda _: True)
    with harness.run_system(ORDERLANE, timer.settings):
        arguments = ["cleanup", "--tenant", _TENANT, "--all", "--yes"]
        yield (
            "cleanup, of one open order",
            timer.time_operation(arguments, cleanup, create_open_order),
        )
        arguments, send = ["send", str(path), "--wait"], partial(streams.send, path, wait=True)
        yield (
            f"send --wait, of up to {_MAX_RECORDS:,}",
            timer.time_operation(arguments, send, write_decision_file),
        )
    if workload is SMALL_WORKLOAD:  # The `send` benchmark covers the large workload.
        yield "send", timer.time_operation(["send", str(path)], partial(streams.send, path))
    yield from _measure_outbox_listing(timer, decisions)


def _measure_outbox_listing(
    timer: _CommandTimer, decisions: list[Decision]
) -> Iterator[tuple[str, Durations]]:
    """Times listing an outbox that a client filled while offline."""
    work_directory = timer.harness.work_directory
    url = f"sqlite:///{work_directory / timer.settings.namespace}.sqlite"
    offline_settings = replace(
        timer.settings, kafka=None, database=None, home=work_directory, outbox=url
    )
    logging.disable(logging.WARNING)
    client = streams.Client(offline_settings)
    client.submit_all(decisions)
    client.close(0)
    logging.disable(logging.NOTSET)

    def read_rows(**_: Settings) -> None:
        with streams.Outbox(offline_settings) as outbox:
            deque(outbox.rows(), 0)

    yield (
        f"outbox, of up to {_MAX_RECORDS:,}",
        timer.time_operation(["outbox", "--outbox", url], read_rows),
    )
