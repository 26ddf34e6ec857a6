"""Tests which service states produce a health message."""

import pytest
from msgspec.structs import replace

from orderlane.cli.console.service_messages import build_service_messages
from orderlane.cli.console.start_commands import find_start_command
from orderlane.streams.admin.services import Service, ServiceReport
from orderlane.streams.policies.due_work import DueWork
from orderlane.streams.policies.group_names import build_policy_group_id


def build_service(kind, name, state, lag=0):
    member_count = int(state in ("running", "lagging"))
    return Service(
        kind=kind,
        name=name,
        group_id=name,
        member_count=member_count,
        offsets={},
        state=state,
        lag=lag,
    )


def build_policies(state, *names, tenant=None):
    group_id = build_policy_group_id("ns", list(names), tenant, "worker")
    return build_service("policies", group_id.removeprefix("ns.policies."), state, lag=5)


def get_messages(services, due_names=(), delay_seconds=0, hidden_kinds=()):
    report = ServiceReport(
        services=services, hidden_kinds=frozenset(hidden_kinds), warnings=[], processor_count=0
    )
    messages = build_service_messages(report, DueWork(frozenset(due_names), delay_seconds))
    return [(message.level, message.text) for message in messages]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("subscriber", "g", "down", 0), "Subscriber g is down."),
        (("subscriber", "g", "running", 9), None),
        (("subscriber", "g", "down", 1), "Subscriber g is down, with 1 unhandled outcome."),
        (("sink", "s", "down", 2), "Sink s is down, with 2 unhandled outcomes."),
        (
            ("sink", "s", "lagging", 2),
            "Sink s is stuck or too slow: it has 2 unhandled outcomes, "
            "and the oldest is over 30 s old.",
        ),
        (("api", "api", "unknown", None), None),
        (("api", "api", "down", 0), "The API is down."),
        (("policies", "timers", "down", 9), "Policy group timers is down."),
    ],
)
def test_a_service_warns_if_it_is_down_or_lagging(arguments, expected_text):
    expected_messages = [("warning", expected_text)] if expected_text else []

    assert get_messages([build_service(*arguments)]) == expected_messages


@pytest.mark.parametrize(
    ("services", "expected_names"),
    [
        ([], ["timers"]),
        ([build_policies("running", "timers")], []),
        ([build_policies("down", "timers", "dispatch", "settle")], ["dispatch", "timers"]),
        ([build_policies("down", "dispatch"), build_policies("running", "timers", "dispatch")], []),
        ([build_policies("down", "timers", tenant="a"), build_policies("running", "timers")], []),
        (
            [
                build_policies("down", "timers", tenant="a"),
                build_policies("running", "timers", tenant="b"),
            ],
            ["timers"],
        ),
    ],
)
def test_a_stopped_policy_with_due_orders_is_an_error(services, expected_names):
    assert get_messages(services, ["timers", "dispatch"]) == [
        ("error", f"The {name} policy is not running, and orders are due for it.")
        for name in expected_names
    ] + [
        ("warning", f"Policy group {service.name} is down.")
        for service in services
        if service.state == "down"
    ]


@pytest.mark.parametrize(
    ("policies", "tenant", "name", "expected_command"),
    [
        (["timers", "settle"], None, None, "orderlane policies --timers --settle"),
        (["dispatch"], "a b", None, "orderlane policies --dispatch '--tenant=a b'"),
        (["dispatch"], "unlisted", None, None),
        (["timers"], None, "custom", None),
    ],
)
def test_start_command_reproduces_the_policy_group(policies, tenant, name, expected_command):
    group_id = build_policy_group_id("orderlane", policies, tenant, name)
    service = build_service("policies", group_id.removeprefix("orderlane.policies."), "down")

    command = find_start_command("orderlane", replace(service, group_id=group_id), ["x", "a b"])
    assert command == expected_command


def test_a_hidden_policy_group_is_not_reported_as_stopped():
    assert get_messages([], ["timers"], hidden_kinds=["policies"]) == []


def test_a_late_timer_is_a_warning_while_the_policy_runs():
    [(level, text)] = get_messages([build_policies("running", "timers")], ["timers"], 31)

    assert level == "warning" and text.startswith("A timer has been due for 31 s.")
