"""Checks that code which is not generated matches the field and effect declarations."""

import pytest

from orderlane.projector.rules.edge_guards import EDGE_GUARDS
from orderlane.projector.rules.effects import build_effect_handler
from orderlane.projector.rules.model import Fact, Order, Resource
from orderlane.projector.storage import tables
from orderlane.schemas.codecs.framing import load_schema_versions
from orderlane.schemas.lifecycle.catalog import get_shipped_catalog
from orderlane.schemas.lifecycle.effects import EFFECTS, Effect
from orderlane.schemas.messages import builders
from orderlane.schemas.messages.decision import Decision, Details
from orderlane.schemas.outcome import OUTCOME_SCHEMAS, Outcome


def get_field_names(schema):
    return {field["name"] for field in schema["fields"]}


def test_a_payment_effect_with_no_movement_entry_is_an_error():
    with pytest.raises(KeyError, match="surcharge"):
        build_effect_handler("surcharge", Effect("payment_status", ("authorized",), "authorized"))


def test_exactly_the_effects_that_can_reject_or_have_optional_fields_have_a_guard():
    assert {
        name for name, effect in EFFECTS.items() if effect.can_reject or effect.optional_fields
    } == {*EDGE_GUARDS} - {None}


def test_the_newest_avro_schemas_have_the_fields_of_the_types():
    schema = load_schema_versions("decision")[-1]

    assert get_field_names(schema) == {*Decision.__struct_fields__}
    assert get_field_names(schema["fields"][-1]["type"][1]) == {*Details.__struct_fields__}
    assert get_field_names(OUTCOME_SCHEMAS[-1]) == {*Outcome.__struct_fields__} - {"namespace"}


@pytest.mark.parametrize(
    ("builder", "action"),
    [
        (builders.Submit, "F-SCH-CREATE"),
        (builders.Transition, "F-PAY-PARTIAL"),
        (builders.Allocate, "ALLOCATE"),
        (builders.Refund, "REFUND"),
        (builders.Amend, "AMEND"),
        (builders.Adjust, "ADJUST"),
        (builders.Payout, "PAYOUT"),
        (builders.PayoutFailed, "PAYOUT-FAILED"),
        (builders.PayIn, "PAY-IN"),
        (builders.SetMerchant, "SET-MERCHANT"),
        (builders.SetCourier, "SET-COURIER"),
    ],
)
def test_a_typed_decision_has_the_fields_of_its_action(builder, action):
    schema = get_shipped_catalog().action_schemas_by_name[action]
    common_fields = {"action", *builders.TypedDecision.__struct_fields__}

    assert {*builder.__struct_fields__} - common_fields == {*schema.fields}


@pytest.mark.parametrize(
    ("row_type", "table"),
    [(Fact, tables.facts), (Order, tables.orders), (Resource, tables.resources)],
)
def test_the_leading_fields_of_a_stored_type_are_its_columns(row_type, table):
    assert {*row_type.__struct_fields__[: len(table.columns)]} == {*table.columns.keys()}
