"""A corrected decision that reuses an invalid decision's id is rejected, with a hint."""

import pytest

from tests.support.decisions import build_decision
from tests.support.rules import Rules


@pytest.mark.parametrize(
    "invalid_fields", [{"tip": -1}, {"at": "yesterday"}], ids=["content", "time"]
)
def test_the_detail_reports_that_the_id_is_consumed(invalid_fields):
    rules, corrected_decision = Rules(), build_decision("F-SUBMIT")
    assert rules.send_one(corrected_decision | invalid_fields).reason == "invalid"

    outcome = rules.send_one(corrected_decision)

    assert outcome.status == "rejected"
    assert "is consumed: send the correction with a new operation_id" in outcome.detail
