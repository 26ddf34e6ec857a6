"""Which decisions a role may send, and how a body and its headers become decisions."""

import json

import pytest
from starlette.datastructures import Headers

from orderlane.schemas.codecs.json_decision import to_json_mapping
from orderlane.schemas.lifecycle.catalog import Catalog
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.schemas.messages.decision import Decision, Details, get_field_markers
from orderlane.streams.api.callers import PARTY_ROLES, Caller
from orderlane.streams.api.decision_parser import DecisionParser
from orderlane.streams.api.problems import Problem
from orderlane.streams.api.request_input import parse_idempotency_key, parse_wait_seconds
from orderlane.streams.producer.validation import DecisionValidator
from tests.support.decisions import TERMS, build_charge, build_decision

_EDGE_HEADER = "[edges.HAND-OVER]\n"
CATALOG = Catalog(
    [
        read_shipped_lifecycle("delivery").replace(
            _EDGE_HEADER, f'{_EDGE_HEADER}actor_attributes = ["photo"]\n'
        )
    ]
)
OWN_ACTIONS = {"merchant": "ACCEPT-ORDER", "courier": "HAND-OVER", "customer": "CANCEL-BY-CUSTOMER"}
TIME = "2027-01-04T12:00:00Z"
RESTRICTED_VALUES = {
    **TERMS,
    **dict.fromkeys(("at", "expires_at", "deadline", "activate_at", "ready_at"), TIME),
    **dict.fromkeys(("courier_id", "promotion", "payment_ref", "payout_id", "lifecycle"), "x"),
    **dict.fromkeys(("amount", "capacity", "tax"), 5),
    **dict.fromkeys(("historical", "external"), True),
    "fulfilled": [{"sku": "ramen", "quantity": 1}],
    "charges": [build_charge("platform", "courier", 5)],
    "zeroed_fields": ["tip"],
    "attributes": {"door": "1"},
    "payer": "merchant",
    "payment_method": "cash",
    "actor": "merchant",
}
COMMON_FIELDS = {"tenant", "lane", "operation_id", "action", "order_id", "metadata"}
ALL_FIELDS = get_field_markers(Decision).keys() | get_field_markers(Details)


def create_parser(role):
    is_party = role in PARTY_ROLES
    caller = Caller("t", role, "mitte" if is_party else None, "own" if is_party else None, 0)
    return DecisionParser(caller, CATALOG, DecisionValidator(CATALOG, "decision"))


def parse_fields(role, key=None, **fields):
    fields = {"operation_id": "1", "order_id": "o", "action": OWN_ACTIONS.get(role)} | fields
    return to_json_mapping(create_parser(role).parse_single(json.dumps(fields).encode(), key)[0])


def catch_problem(function, *arguments, **options):
    with pytest.raises(Problem) as raised:
        function(*arguments, **options)
    return json.loads(raised.value.to_response().body)


@pytest.mark.parametrize("role", PARTY_ROLES)
def test_party_may_send_only_its_own_actions_and_fields(role):
    decision = parse_fields(role, expected_version=2, wait_seconds=3, metadata={"a": "b"})
    assert (decision["tenant"], decision["lane"]) == ("t", "mitte")
    assert (decision["actor"], decision[f"{role}_id"]) == (role, "own")
    assert parse_fields(role, tenant="t", lane="mitte", **{f"{role}_id": "own"})["actor"] == role

    assert ALL_FIELDS - RESTRICTED_VALUES.keys() == {
        *COMMON_FIELDS,
        "expected_version",
        "wait_seconds",
    }
    for name, value in (RESTRICTED_VALUES | {"tenant": "other", "lane": "other"}).items():
        if (role, name) == ("merchant", "ready_at"):
            assert "ready_at" in parse_fields(role, ready_at=value)
        else:
            assert catch_problem(parse_fields, role, **{name: value})["status"] == 403, name

    edges = CATALOG.lifecycles["delivery"].edges
    for action in *CATALOG.action_schemas_by_name, "RESUME", "CONFIGURE":
        if action in edges and role in edges[action].actors:
            assert parse_fields(role, action=action.lower())["action"] == action
        elif action == f"SET-{role.upper()}":
            assert parse_fields(role, action=action, order_id=None, capacity=0)["capacity"] == 0
        else:
            status = 403 if action in CATALOG.action_schemas_by_name else 400
            assert catch_problem(parse_fields, role, action=action)["status"] == status, action


def test_detail_has_a_hint_for_a_common_mistake():
    order = TERMS | {"action": "PLACE-ORDER", "lane": "mitte"}
    header_hint = "set the field or the header Idempotency-Key."
    for role, fields, expected_suffix in (
        ("merchant", {"action": "ACCEPT_ORDER"}, "did you mean ACCEPT-ORDER?"),
        ("merchant", {"operation_id": None}, header_hint),
        ("service", order | {"operation_id": None}, header_hint),
        ("service", order, "missing, and defaults to 'food'; action PLACE-ORDER is in delivery."),
        ("service", order | {"lifecycle": "food"}, "is 'food'; action PLACE-ORDER is in delivery."),
    ):
        problem = catch_problem(parse_fields, role, **fields)
        assert problem["status"] == 400
        assert problem["detail"].endswith(expected_suffix)


def test_party_may_set_only_the_attributes_that_its_edge_lists():
    attributes = {"photo": "1.jpg", "door": None}
    assert parse_fields("courier", attributes=attributes)["attributes"] == {"photo": "1.jpg"}
    for fields in {"attributes": {"door": ""}}, {"attributes": attributes, "action": "PICK-UP"}:
        assert catch_problem(parse_fields, "courier", **fields)["status"] == 403


@pytest.mark.parametrize("role", PARTY_ROLES)
def test_party_can_send_the_unset_values_of_a_generated_client(role):
    nulls = dict.fromkeys(ALL_FIELDS - {"operation_id", "order_id", "action"})
    zeros = {name: type(value)() for name, value in RESTRICTED_VALUES.items()}
    zeros |= {"tenant": "", "lane": "", "metadata": {}, "ready_at": "0001-01-01T00:00:00Z"}
    defaults = {"lifecycle": "food", "payer": "platform", "payment_method": "card", "tip": "0"}
    for fields in nulls, zeros, defaults | {"at": "0001-01-01T00:00:00"}:
        assert parse_fields(role, **fields) == parse_fields(role)
    if role != "customer":
        fields = {"action": f"SET-{role}", "order_id": "", "expected_version": 0, "capacity": 2}
        assert parse_fields(role, **zeros | fields)["capacity"] == 2


def test_operation_ids_of_parties_are_distinct_from_all_others():
    callers = [Caller("t", role, "l", name, 0) for role in PARTY_ROLES for name in ("a", "a:b")]
    for owner in callers:
        for name in "c", "b:c", "policy:c", callers[0].to_stored_id("c"):
            own_ids = [caller.to_own_id(owner.to_stored_id(name)) for caller in callers]
            assert own_ids == [name if caller is owner else None for caller in callers]
    assert parse_fields("merchant", operation_id="é" * 128)["operation_id"].endswith("é" * 128)
    assert (
        "limit is 128" in catch_problem(parse_fields, "merchant", operation_id="x" * 129)["detail"]
    )


def test_malformed_body_has_a_pointer_to_each_field():
    for fields, expected_pointers in (
        ({"order_Id": "o"}, ["/order_Id"]),
        ({"operation_id": None, "wait_seconds": -1}, ["/operation_id", "/wait_seconds"]),
        ({"action": ""}, ["/action"]),
        ({"lane": []}, ["/lane"]),
        ({"\ud800": 1}, [""]),
        ({"key": "2"}, ["/operation_id"]),
    ):
        problem = catch_problem(parse_fields, "merchant", **fields)
        assert (problem["status"], problem["reason"]) == (400, "malformed")
        assert [error["pointer"] for error in problem["errors"]] == expected_pointers
    parser = create_parser("service")
    for body in b"", b"{", b"\xff", b"null", b'"text"', b'{"a":1,"a":2}', b"[0]", b"9" * 5000:
        for parse in parser.parse_single, parser.parse_batch:
            assert catch_problem(parse, body)["status"] == 400, body


def test_batch_error_names_the_index():
    valid_item = build_decision("ACCEPT-ORDER")
    parse_batch = create_parser("merchant").parse_batch
    items = [valid_item, valid_item | {"order_id": ""}, valid_item, 5]
    problem = catch_problem(parse_batch, json.dumps(items).encode())
    assert [error["pointer"] for error in problem["errors"]] == ["/1/order_id", "/3"]
    problem = catch_problem(parse_batch, json.dumps([valid_item, valid_item | {"tip": 1}]).encode())
    assert problem["status"] == 403
    assert "index 1" in problem["detail"]
    assert len(catch_problem(parse_batch, json.dumps([{}] * 1000).encode())["errors"]) == 20


def test_oversized_input_is_too_large():
    parser, item = create_parser("service"), build_decision("ACCEPT-ORDER")
    assert len(parser.parse_batch(json.dumps([item] * 1000).encode())) == 1000
    for parse, body in (
        (parser.parse_batch, json.dumps([item] * 1001)),
        (parser.parse_single, json.dumps(item | {"metadata": {"a": "x" * 2**18}})),
        (parser.parse_single, '{"a":' * 40 + "1" + "}" * 40),
        (parser.parse_batch, "[" * 40 + "]" * 40),
        (parser.parse_batch, "[" * 1_000_000),
    ):
        assert catch_problem(parse, body.encode())["status"] == 413


def test_idempotency_key_can_be_quoted():
    for header, expected_key in (
        ("a b", "a b"),
        ('"a b"', "a b"),
        (r'"a\"\\b"', r'a"\b'),
        ('"a', '"a'),
        ("寿司", "寿司"),
        ("", None),
    ):
        headers = Headers(raw=[(b"idempotency-key", header.encode())])
        assert parse_idempotency_key(headers) == expected_key
    headers = Headers(raw=[(b"idempotency-key", b"\xff")])
    assert catch_problem(parse_idempotency_key, headers)["status"] == 400
    for operation_id in None, "", "1", 1:
        assert parse_fields("merchant", "1", operation_id=operation_id) == parse_fields("merchant")


def test_prefer_sets_the_wait():
    for values, expected_seconds in (
        ([], 10),
        (["wait=0"], 0),
        (['return=minimal, Wait = "3"'], 3),
        (["Respond-Async"], 0),
        (["respond-async", "wait=5"], 5),
        (["wait=" + "9" * 5000], 60),
        (["wait=-1, nowait=1"], 10),
    ):
        headers = Headers(raw=[(b"prefer", value.encode()) for value in values])
        assert parse_wait_seconds(headers) == expected_seconds, values
