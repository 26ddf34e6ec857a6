"""Checks the simulator's transition coverage, its final state and its command."""

import os
import pty
import re
import signal
import subprocess
from contextlib import suppress
from functools import partial

import pytest

from orderlane import streams
from orderlane.cli.commands.simulator import print_simulation
from orderlane.schemas.errors import InputError, UnavailableError
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.streams.runtime.timeouts import WaitTimeout
from orderlane.streams.simulator import simulation
from tests.support.command_line import assert_command_fails, parse_stdout_lines, run_cli_commands
from tests.support.decisions import build_decisions, set_courier
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_decision_end_offsets
from tests.support.lifecycles import apply_replacements, install_lifecycle_text
from tests.support.policies.driver import apply_decision_groups
from tests.support.policies.lifecycles import PARCEL
from tests.support.policies.workers import ALL_POLICY_FLAGS, Worker
from tests.support.subscribers import consume_all_outcomes

TRANSITION_COUNT_QUERY = """
    SELECT count(DISTINCT (action, from_state)) FROM fact_rows
    WHERE event_version IS NOT NULL AND action NOT IN ('AMEND', 'ADJUST', 'REFUND') AND tenant = %s
"""


def run_simulation(ns, **options):
    result = streams.simulate(**{"rate": 100, "duration": 1, **options}, settings=ns.settings)
    assert (result.missing, result.open) == ([], 0)
    assert ns.execute_sql(TRANSITION_COUNT_QUERY, result.tenant) == [(result.transitions,)]
    return result


def read_order_terms(ns, tenant):
    columns = "order_id, lane, merchant_id, customer_id, goods, tip, discount"
    query = f"SELECT {columns} FROM order_rows WHERE tenant = %s ORDER BY order_key"
    return {row.order_id: row for row in ns.execute_sql(query, tenant)}


@pytest.mark.slow
def test_simulation_covers_59_transitions_in_new_tenant_and_leaves_no_lag(ns):
    # Use the same ids as the simulator, but in another tenant.
    apply_decision_groups(
        ns, [set_courier(1, "courier-0")], build_decisions(["F-SUBMIT", "F-CANCEL-C"], "order-1")
    )

    with ns.run_worker_thread():
        result = run_simulation(ns)
        assert not any(status.lag for status in ns.get_status())

    assert (result.transitions, result.by_policies) == (59, {})
    assert result.placed == len(read_order_terms(ns, result.tenant)) >= 100
    outcomes = ns.read_outcomes()
    assert [outcome.tenant for outcome in outcomes if outcome.tenant != result.tenant] == [
        "default"
    ] * 3
    assert result.outcomes.total() == len(outcomes) - 3
    assert result.outcomes["duplicate"] and result.outcomes["stale"]
    applied_actions = {outcome.action for outcome in outcomes if outcome.status == "applied"}
    assert {"AMEND", "ADJUST", "PAYOUT"} <= applied_actions
    assert ns.execute_sql("SELECT 1 FROM orders WHERE payment_method = 'cash' AND captured > 0")
    ns.assert_consistent(ready=True)


def test_simulation_at_outcome_version_1_sends_nothing_that_needs_version_2(empty_ns):
    streams.init(2, outcome_version=1, settings=empty_ns.settings)
    empty_ns.partitions = range(2)

    with empty_ns.run_worker_thread():
        result = run_simulation(empty_ns, duration=0)

    assert "dead_letter" not in result.outcomes
    assert empty_ns.execute_sql("SELECT max(tax) FROM orders") == [(0,)]
    empty_ns.assert_consistent(ready=True)


def test_simulation_with_policies_covers_59_transitions_and_sends_no_policy_action(ns, tmp_path):
    Worker(ns, tmp_path / "worker", *ALL_POLICY_FLAGS)
    with ns.run_worker_thread():
        result = run_simulation(ns, policies=True, rate=300)
        ns.wait_until_idle()

    assert result.transitions == 59
    assert {"F-SCH-ACT", "ALLOCATE", "F-ASSIGN", "F-SETTLE"} <= set(result.by_policies)
    simulator_actions = {
        outcome.action
        for outcome in ns.read_outcomes()
        if not outcome.operation_id.startswith("policy:")
    }
    assert not simulator_actions & {"F-SCH-ACT", "ALLOCATE", "F-ASSIGN", "F-SETTLE"}
    ns.assert_consistent(ready=True)


@pytest.mark.slow
def test_simulation_covers_pickup_lifecycle_and_is_deterministic_per_seed(ns):
    streams.init(lifecycle="pickup", settings=ns.settings)
    with ns.run_worker_thread():
        runs = [
            run_simulation(ns, lifecycle="pickup", seed=seed, rate=500, duration=0.1)
            for seed in (7, 7, 8)
        ]

    first_orders, same_seed_orders, other_seed_orders = (
        [read_order_terms(ns, run.tenant)[f"order-{index + 1}"] for index in range(50)]
        for run in runs
    )
    assert first_orders == same_seed_orders != other_seed_orders
    assert ns.execute_sql("SELECT DISTINCT lifecycle FROM order_rows") == [("pickup",)]
    ns.assert_consistent(ready=True)


@pytest.mark.slow
@pytest.mark.parametrize("policies", [False, True])
@pytest.mark.parametrize("lifecycle", ["delivery", "food", "pickup", "parcel"])
def test_simulation_covers_each_lifecycle_at_low_and_high_rates(ns, tmp_path, lifecycle, policies):
    streams.init(lifecycle="pickup", settings=ns.settings)
    streams.init(lifecycle="delivery", settings=ns.settings)
    install_lifecycle_text(ns, PARCEL, tmp_path)
    if policies:
        Worker(ns, tmp_path / "worker", *ALL_POLICY_FLAGS)
    with ns.run_worker_thread():
        for seed, (rate, duration) in enumerate([(0.1, 0), (500, 1)]):
            options = {"seed": seed, "rate": rate, "duration": duration}
            run_simulation(ns, lifecycle=lifecycle, policies=policies, **options)
        ns.wait_until_idle()
    ns.assert_consistent(ready=True)


@pytest.mark.slow
def test_transitions_that_a_guard_rejects_are_reported(ns, tmp_path, capsys):
    header = "[edges.CANCEL-BY-MERCHANT]\n"
    guard = header, f"{header}when = 'state != \"ready\"'\n"
    install_lifecycle_text(
        ns, apply_replacements(read_shipped_lifecycle("delivery"), guard), tmp_path
    )

    with ns.run_worker_thread():
        result = streams.simulate(duration=0, lifecycle="delivery", settings=ns.settings)

    assert (result.missing, result.open) == ([("CANCEL-BY-MERCHANT", "ready")], 0)
    print_simulation(result)
    assert re.search(
        r"rejected by guards: \d+ CANCEL-BY-MERCHANT\n"
        "not covered: edge CANCEL-BY-MERCHANT from ready\n$",
        capsys.readouterr().out,
    )
    ns.assert_consistent(ready=True)


def test_invalid_arguments_are_rejected_before_sending(ns):
    initial_offsets = read_decision_end_offsets(ns)
    for name, values in {
        "rate": [0, -1, 5001, float("nan")],
        "duration": [-1, float("nan")],
        "lifecycle": ["pickup"],
        "seed": [10**300],
    }.items():
        for value in values:
            with pytest.raises(InputError, match=name):
                streams.simulate(**{name: value}, settings=ns.settings)

    assert read_decision_end_offsets(ns) == initial_offsets


def test_timeout_without_processor_names_required_command(ns, monkeypatch):
    monkeypatch.setattr(simulation, "WaitTimeout", partial(WaitTimeout, seconds=0.3))

    with pytest.raises(UnavailableError, match="needs `orderlane process`"):
        streams.simulate(settings=ns.settings)


@pytest.mark.slow
def test_command_prints_summary_or_json_to_stdout_and_progress_to_stderr(ns):
    arguments = "simulate", "--duration", "0.1"
    with ns.run_worker_thread():
        text_result, json_result, invalid_result = run_cli_commands(
            ns, [arguments, (*arguments, "--json"), (*arguments, "--rate", "0")]
        )

    summary = (
        r"\d+ orders in [\d.]+ s covered 59 of 59 transitions, in tenant (\S+)\noutcomes: .*\n"
    )
    assert (text_result.returncode, json_result.returncode) == (0, 0)
    assert text_result.stderr.startswith(f"tenant {re.fullmatch(summary, text_result.stdout)[1]}\n")
    assert "\x1b" not in text_result.stderr
    [result] = parse_stdout_lines(json_result)
    assert (result["transitions"], result["missing"], result["open"]) == (59, [], 0)
    assert result["placed"] == len(read_order_terms(ns, result["tenant"]))
    assert_command_fails(invalid_result, 2, "rate")


@pytest.mark.slow
def test_terminal_shows_progress_and_cleanup_command_after_sigint(ns):
    screen, (reader, terminal) = bytearray(), pty.openpty()
    os.set_blocking(reader, False)

    def read_screen():
        with suppress(OSError):
            screen.extend(os.read(reader, 1 << 20))
        return screen.decode(errors="replace")

    with ns.run_worker_thread():
        child = ns.start_process(
            *("simulate", "--duration", "3600"),
            env=ns.environment | {"TERM": "xterm", "COLUMNS": "120"},
            stdout=subprocess.DEVNULL,
            stderr=terminal,
            # A child of a background job would inherit SIG_IGN for SIGINT.
            preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
        )
        os.close(terminal)
        wait_until(lambda: len(set(re.findall(r"(\d+) orders finished", read_screen()))) > 2)
        child.send_signal(signal.SIGINT)
        wait_until(lambda: read_screen() and child.poll() is not None)
        text = read_screen()
        os.close(reader)

        assert child.returncode == 130
        assert "Traceback" not in text
        assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l"), "the cursor was not restored"
        cleanup_arguments = re.search("`orderlane (cleanup .*)`", text)[1].split()
        assert ns.run_command(*cleanup_arguments, "--yes").returncode == 0
        ns.wait_until_idle()
    ns.assert_consistent(ready=True)


def test_namespace_with_subscribers_requires_with_subscribers(ns):
    def interrupt(_):
        raise KeyboardInterrupt

    consume_all_outcomes(ns)

    with pytest.raises(InputError, match="has subscribers"):
        streams.simulate(progress=interrupt, settings=ns.settings)
    with pytest.raises(KeyboardInterrupt):
        streams.simulate(with_subscribers=True, progress=interrupt, settings=ns.settings)
