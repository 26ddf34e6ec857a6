"""The engine's arguments, its interface as a client, and its queries."""

import asyncio
import inspect
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from orderlane.projector.rules import operations
from orderlane.schemas.errors import InputError, InvalidDecision, NotKnownYet, OrderlaneError
from orderlane.streams import Client, Posting, Receipt
from orderlane.streams.testing import Balance, Engine, EngineReceipt
from tests.support.decisions import HAPPY_PATH, TERMS, build_decision, build_decisions, set_courier
from tests.support.lifecycles import PICKUP, apply_replacements


def test_engine_loads_no_server_library():
    program = """
import sys
from orderlane.streams.testing import Engine
engine = Engine(["delivery"], timers=True, dispatch=True, settle=True)
engine.submit(dict(operation_id="1", lane="a", action="SET-COURIER", courier_id="c", capacity=1))
engine.advance(days=1)
print(*sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-P", "-c", program], text=True)

    heavy_modules = {"sqlalchemy", "psycopg", "confluent_kafka", "faust", "scipy", "numpy", "cel"}
    assert "msgspec" in output.split()
    assert heavy_modules.intersection(output.split()) == set()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lifecycles": "delivery"}, r"must be a list, such as \['delivery'\]"),
        ({"lifecycles": ["missing.toml"]}, "cannot read file missing.toml"),
        ({"start_time": datetime.fromisoformat("2027-01-01")}, "start_time"),
        ({"dispatch": "nearest"}, "dispatch must be"),
        ({"dispatch": True, "lead_seconds": -1}, "lead_seconds must be"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Engine(**arguments)


def test_lifecycle_is_checked(tmp_path):
    path = tmp_path / "leaky.toml"
    path.write_text(apply_replacements(PICKUP, ('"release_hold", ', "")))

    with pytest.raises(InputError, match="hold"):
        Engine([path])


@pytest.mark.parametrize(("real_type", "substitute"), [(Client, Engine), (Receipt, EngineReceipt)])
def test_substitute_has_every_public_method_with_the_same_parameters(real_type, substitute):
    for name, method in inspect.getmembers(real_type, inspect.isfunction):
        if not name.startswith("_"):
            parameters = inspect.signature(getattr(substitute, name)).parameters
            assert list(parameters) == list(method.__code__.co_varnames[: len(parameters)]), name
            assert (
                len(parameters) == method.__code__.co_argcount + method.__code__.co_kwonlyargcount
            )


def test_invalid_decisions_raise_as_in_the_client_and_process_nothing():
    engine, valid_decision = Engine(), build_decision("F-SUBMIT")

    with pytest.raises(InvalidDecision, match=r"^tip"):
        engine.submit(valid_decision | {"tip": -1})
    with pytest.raises(InvalidDecision, match="not in ISO 4217"):
        engine.submit(valid_decision | {"currency": "PTS"})
    with pytest.raises(InputError, match="decision 2: tip"):
        engine.submit_all([valid_decision, valid_decision | {"tip": -1}])
    with pytest.raises(InputError, match="for a single decision, use submit"):
        engine.submit_all(valid_decision)
    with pytest.raises(InputError, match="connection must be None"):
        engine.submit(valid_decision, connection=object())

    assert engine.outcomes == []
    assert engine.submit(build_decision("TELEPORT")).reason == "unknown_action"


def test_lifecycle_currency_is_accepted(tmp_path):
    path = tmp_path / "points.toml"
    path.write_text(f'currencies = ["PTS"]\n{PICKUP}')
    decision = build_decision("PAY-IN", None, merchant_id="m", currency="PTS", amount=5)

    assert Engine([path]).submit(decision).status == "applied"


def test_receipts_follow_a_waiting_decision_and_its_duplicate():
    engine, early_decision = Engine(), build_decision("F-MERCHANT-ACCEPT", wait_seconds=60)
    original, duplicate = engine.submit_all([early_decision, early_decision])
    assert (original.status, original.reason) == ("waiting", "unknown_order")

    submission, following = engine.submit_all(build_decisions(["F-SUBMIT", "F-PREPARE"]))

    outcomes = [receipt.outcome() for receipt in (submission, original, duplicate, following)]
    assert [(item.action, item.status, item.duplicate) for item in outcomes] == [
        ("F-SUBMIT", "applied", False),
        ("F-MERCHANT-ACCEPT", "applied", False),
        ("F-MERCHANT-ACCEPT", "applied", True),
        ("F-PREPARE", "applied", False),
    ]
    assert (original.status, original.reason) == ("applied", None)


def test_waiting_for_an_outcome_advances_the_clock_no_further_than_needed():
    engine = Engine(start_time=(start_time := datetime(2030, 5, 1, tzinfo=UTC)))
    receipt = engine.submit(build_decision("F-MERCHANT-ACCEPT", wait_seconds=60))

    with pytest.raises(NotKnownYet, match="still waiting after timeout=5 s"):
        receipt.outcome(timeout=5)
    assert engine.now == start_time + timedelta(seconds=5)

    assert receipt.outcome(timeout=None).status == "rejected"
    assert engine.now == start_time + timedelta(seconds=60, microseconds=1)


def test_async_interface_gives_outcomes():
    async def submit_order():
        async with Engine() as engine:
            first_receipt = await engine.submit_async(build_decision("F-SUBMIT"))
            [receipt] = await engine.submit_all_async([build_decision("F-CANCEL-C")])
            return await first_receipt, await receipt.outcome_async()

    assert [outcome.version for outcome in asyncio.run(submit_order())] == [1, 2]


def test_outcomes_and_snapshots_do_not_change_with_later_decisions():
    engine = Engine()
    receipt = engine.submit(build_decision("F-SUBMIT", attributes={"floor": "1"}))
    outcome, order = receipt.outcome(), engine.get_order("o", lane="mitte")

    engine.submit(build_decision("AMEND", tip=0, attributes={"floor": "2"}))

    assert engine.outcomes[0] == receipt.outcome() == outcome
    assert [item.total for item in engine.outcomes] == [3399, 3299]
    assert (order.tip, order.attributes) == (100, {"floor": "1"})
    with pytest.raises(AttributeError):
        order.state = "settled"
    with pytest.raises(TypeError):
        order.attributes["floor"] = "3"


def test_settled_order_has_postings_and_balances():
    engine = Engine()
    engine.submit_all([set_courier(), *build_decisions(HAPPY_PATH)])

    assert engine.list_postings("o", lane="mitte")[:2] == [
        Posting("customer", "u", -3399),
        Posting("hold", None, 3399),
    ]
    assert engine.list_balances() == [
        Balance("default", "mitte", "merchant", "m", "EUR", 3100),
        Balance("default", "mitte", "courier", "c", "EUR", 399),
    ]
    assert engine.get_balance("platform", lane="mitte", currency="EUR") == -100
    assert engine.get_balance("courier", "c", lane="soho", currency="EUR") == 0
    with pytest.raises(InputError, match="account is 'merchants', expected one of"):
        engine.get_balance("merchants", "m", lane="mitte", currency="EUR")
    with pytest.raises(InputError, match="expected the merchant's id"):
        engine.get_balance("merchant", lane="mitte", currency="EUR")
    with pytest.raises(InputError, match="'o' does not exist in tenant 'other', lane 'mitte'"):
        engine.get_order("o", lane="mitte", tenant="other")


def test_order_is_overdue_from_its_limit_until_it_leaves_the_state():
    engine = Engine(["delivery"])
    engine.submit(build_decision("PLACE-ORDER", lifecycle="delivery", **TERMS))
    engine.submit_all(build_decisions(["ACCEPT-ORDER", "MARK-READY"]))

    engine.advance(seconds=899)
    assert engine.list_overdue_orders() == []
    engine.advance(seconds=1)
    [order] = engine.list_overdue_orders()
    assert (order.order_id, order.state, order.overdue_at) == ("o", "ready", engine.now)
    engine.submit(build_decision("CANCEL-BY-PLATFORM"))
    assert engine.list_overdue_orders() == []


def test_exception_in_the_rules_names_the_operation_and_stops_the_engine(monkeypatch):
    engine = Engine()
    with monkeypatch.context() as patch:
        patch.setattr(operations, "build_order", lambda *_: 1 / 0)
        with pytest.raises(OrderlaneError, match=r"'x' \(F-SUBMIT\) failed.*ZeroDivisionError"):
            engine.submit(build_decision("F-SUBMIT", operation_id="x"))

    assert "ZeroDivisionError" in str(engine.failure)
    with pytest.raises(OrderlaneError, match="the engine has stopped"):
        engine.submit(set_courier())
