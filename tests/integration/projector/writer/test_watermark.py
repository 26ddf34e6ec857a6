"""Tests the watermark and the timestamps that cleanup assigns."""

from datetime import UTC, datetime

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError
from tests.support.decisions import build_decision, set_courier
from tests.support.matrix.commands import (
    clean_up_and_verify,
    get_tenant_order_states,
    run_tenant_cleanup,
)


def build_datetime(year_number):
    return datetime(year_number, 1, 1, tzinfo=UTC)


def format_timestamp(year_number):
    return f"{year_number}-01-01T00:00:00Z"


def get_cancellation_times(ns):
    return dict(ns.execute_sql("SELECT order_id, at FROM order_events WHERE edge = 'F-CANCEL-S'"))


@pytest.mark.slow
def test_the_watermark_is_the_latest_time_stored_for_the_tenant_anywhere(ns):
    decisions_by_kind = {
        "event": build_decision("F-SUBMIT", at=format_timestamp(2021)),
        "capacity": set_courier(lane="nord", at=format_timestamp(2022)),
        "rejection": build_decision("F-READY", at=format_timestamp(2023)),
        "wait": build_decision("F-READY", at=format_timestamp(2024), wait_seconds=3600),
        "activation": build_decision(
            "F-SCH-CREATE", at=format_timestamp(2020), activate_at=format_timestamp(2125)
        ),
    }
    ns.send_and_process(
        request | {"tenant": tenant}
        for tenant, last in decisions_by_kind.items()
        for request in (last, build_decision("F-SUBMIT", "earlier", at=format_timestamp(2020)))
    )

    watermarks = [
        streams.watermark(tenant, settings=ns.settings) for tenant in (*decisions_by_kind, "nobody")
    ]

    assert watermarks == [*map(build_datetime, (2021, 2022, 2023, 2024, 2125)), None]
    clean_up_and_verify(ns, *decisions_by_kind)


def test_cleanup_uses_the_current_time_unless_the_order_has_a_later_timestamp(ns):
    ns.send_and_process(
        [
            build_decision("F-SUBMIT", "past", at=format_timestamp(2020)),
            build_decision("F-SUBMIT", "ahead", at=format_timestamp(2120)),
            build_decision("F-SCH-CREATE", "scheduled", activate_at=format_timestamp(2130)),
        ]
    )
    start_time = datetime.now(UTC)

    with ns.run_worker_thread():
        run_tenant_cleanup(ns, all=True)

    timestamps = get_cancellation_times(ns)
    assert start_time <= timestamps.pop("past") <= datetime.now(UTC)
    cap = ns.execute_sql("SELECT created_at FROM orders WHERE order_id = 'ahead'")[0].created_at
    assert timestamps == {"ahead": cap, "scheduled": build_datetime(2130)}
    ns.assert_consistent(ready=True)


@pytest.mark.slow
def test_an_explicit_timestamp_is_used_unless_it_is_below_the_tenant_watermark(ns):
    ns.send_and_process(
        [
            build_decision("F-SUBMIT", "a", at=format_timestamp(2020)),
            build_decision("F-SUBMIT", "b", "nord", at=format_timestamp(2022)),
            build_decision("F-SUBMIT", "c", tenant="second", at=format_timestamp(2120)),
        ]
    )

    with ns.run_worker_thread():
        with pytest.raises(InputError, match=f"below the watermark, {format_timestamp(2022)}"):
            run_tenant_cleanup(ns, lane="mitte", all=True, at=build_datetime(2021))
        assert set(get_tenant_order_states(ns).values()) == {"submitted"}
        run_tenant_cleanup(ns, lane="mitte", all=True, at=build_datetime(2022))
        result = ns.run_command(
            "cleanup", "--tenant", "default", "--all", "--yes", "--at", format_timestamp(2023)
        )

    assert result.returncode == 0, result.stderr
    assert get_cancellation_times(ns) == {"a": build_datetime(2022), "b": build_datetime(2023)}
    clean_up_and_verify(ns, "second")
