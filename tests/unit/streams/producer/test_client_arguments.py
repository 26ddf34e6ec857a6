"""The client handles common mistakes in a caller's arguments."""

import uuid
from decimal import Decimal

import pytest

from orderlane.schemas.errors import InputError
from orderlane.streams import Client, Outbox
from tests.support.decisions import build_decision


@pytest.fixture
def client(tmp_path):
    client = Client(home=tmp_path)
    yield client
    client.close(0)


def test_a_uuid_is_accepted_as_an_order_id(client):
    order_id = uuid.uuid4()
    client.submit(build_decision("F-READY", order_id=order_id))
    with Outbox(client.settings) as outbox:
        assert [row.decision["order_id"] for row in outbox.rows()] == [str(order_id)]


def test_a_decimal_amount_is_rejected_with_its_type_in_the_message(client):
    with pytest.raises(InputError, match=r"tip is Decimal\('3'\); write money as a whole number"):
        client.submit(build_decision("F-SUBMIT", tip=Decimal(3)))


def test_a_misspelled_action_logs_a_warning_and_a_custom_action_does_not(client, caplog):
    client.submit_all([build_decision("F-MERCHANT-ACEPT"), build_decision("L-WASH")])
    assert "did you mean F-MERCHANT-ACCEPT?" in caplog.text
    assert "L-WASH" not in caplog.text


def test_submit_all_rejects_a_single_decision(client):
    with pytest.raises(InputError, match="for a single decision, use submit"):
        client.submit_all(build_decision("F-READY"))
