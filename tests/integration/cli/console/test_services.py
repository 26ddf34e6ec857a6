"""The console and `orderlane services` report each service's state and lag."""

import shlex
from threading import Event

import pytest

from orderlane.schemas.errors import InputError
from orderlane.streams.admin import services
from tests.support.api import run_api_thread
from tests.support.console import extract_text, find_elements, run_console_server
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_outcome_end_offsets
from tests.support.policies.workers import Worker
from tests.support.sinks import run_forward_thread, wait_for_sinks, write_sinks
from tests.support.subscribers import (
    Subscriber,
    build_submit_decisions,
    consume_all_outcomes,
    delete_subscriber_group,
)


def read_states(ns):
    report = services.ServiceReader(ns.cluster).read_report()
    return {(entry.kind, entry.name): (entry.state, entry.lag) for entry in report.services}


@pytest.mark.slow
def test_a_stopped_subscriber_is_listed_after_its_offsets_expire_and_until_it_is_retired(ns):
    group_id = f"{ns.name}.subscriber.g"
    assert services.read_subscriber_groups(ns.cluster) == []
    with ns.run_worker_thread(), run_console_server(ns) as console:
        with Subscriber(ns) as subscriber:
            ns.wait_until_idle()
            subscriber.wait_until_caught_up()
            with pytest.raises(InputError, match="has a running member"):
                services.retire_service(ns.cluster, group_id, print)
            text = extract_text(console.wait_for_text("Subscribers 1 running"))
            assert "Policies none API not seen Subscribers 1 running Sinks none" in text
            page = console.wait_for_text("Partitions with an owner: 2 of 2", "/services")
            assert "Processors running" in extract_text(page)
            assert "API not seen api" in extract_text(page)
        assert "message ok" not in console.wait_for_text("Subscriber g is down.")
        expected_offsets = read_outcome_end_offsets(ns)
        ns.send(build_submit_decisions(1))
        page = console.wait_for_text("Subscriber g is down, with 2 unhandled outcomes.")
        assert "message ok" not in page

        delete_subscriber_group(ns)
        [group] = services.read_subscriber_groups(ns.cluster)
        assert (group.name, group.offsets, group.has_expired_offsets) == (
            "g",
            expected_offsets,
            True,
        )
        page = console.wait_for_text("computed from its position backup", "/services")
        assert "Members: 0 · Lag in outcomes: 2" in page
        assert "Only if this service is permanently removed" in page
        with pytest.raises(InputError, match=f"the group ids are: {group_id}$"):
            services.retire_service(ns.cluster, "g", print)

        [command] = find_elements(page, "code", 'class="command"')
        result = ns.run_command(*shlex.split(extract_text(command))[1:], "--yes")
        assert result.returncode == 0 and "It has 2 unhandled outcomes" in result.stderr
        assert services.read_subscriber_groups(ns.cluster) == []
        console.wait_for_text("Healthy")


@pytest.mark.slow
def test_retiring_needs_confirmation_and_makes_the_group_new(ns):
    ns.send_and_process(build_submit_decisions(1))
    outcomes = consume_all_outcomes(ns)
    arguments = "services", "--retire", f"{ns.name}.subscriber.g"

    assert ns.run_command(*arguments).returncode == 1
    assert read_states(ns)["subscriber", "g"] == ("down", 0)
    assert ns.run_command(*arguments, "--yes").returncode == 0
    assert consume_all_outcomes(ns) == outcomes


@pytest.mark.slow
def test_each_kind_of_service_is_reported_while_it_runs_and_after_it_stops(
    ns, tmp_path, monkeypatch
):
    monkeypatch.setattr(services, "MAX_LAG_SECONDS", 3)
    sinks_file = write_sinks(tmp_path, copy={"topic": f"{ns.name}-events"})
    is_unblocked = Event()
    policies = "policies", "timers.dispatch"
    names = policies, ("api", "api"), ("subscriber", "g"), ("sink", "copy")
    with ns.run_worker_thread(), run_console_server(ns) as console:
        worker = Worker(ns, tmp_path, "--timers", "--dispatch")
        worker.wait_until(lambda: worker.partitions)
        with (
            run_api_thread(ns),
            run_forward_thread(ns, sinks_file),
            Subscriber(ns, lambda _: is_unblocked.wait(90)),
        ):
            try:
                ns.send(build_submit_decisions(2))
                console.wait_for_text("Subscriber g is stuck or too slow")
            finally:
                is_unblocked.set()
            wait_for_sinks(ns, "copy")
            wait_until(lambda: read_states(ns) == dict.fromkeys(names, ("running", 0)))
            console.wait_for_text("Healthy")
        assert worker.terminate() == 0
        wait_until(lambda: read_states(ns) == dict.fromkeys(names, ("down", 0)))
        assert "policy is not running" not in console.wait_for_text("The API is down.")
        console.wait_for_text("Policy group timers.dispatch is down.")
        page = console.wait_for_text("Sink copy is down.", "/services")
        commands = list(map(extract_text, find_elements(page, "code", 'class="command"')))
        assert commands[0] == f"orderlane policies --namespace={ns.name} --timers --dispatch"
        assert "--retire=" in commands[1]
        assert commands[2] == f"orderlane serve --namespace={ns.name}"

        times = {"at": "2020-01-01T00:00:00Z", "deadline": "2020-01-01T00:01:00Z"}
        ns.send([build_decision("F-SUBMIT", "late", **times), *build_decisions(MERCHANT_ACTIONS)])
        for name in "timers", "dispatch":
            console.wait_for_text(f"The {name} policy is not running, and orders are due for it.")
        console.wait_for_text("Sink copy is down, with", "/services")
