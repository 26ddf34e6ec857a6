"""Producers accept ISO 4217 and a lifecycle's own `currencies`. The processor accepts any code."""

from dataclasses import replace

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle.catalog import get_shipped_catalog
from orderlane.streams.producer.validation import DecisionValidator
from tests.support.decisions import TERMS, build_decision, find_lane_for_partition
from tests.support.files import collect_file_errors, parse_decision_file
from tests.support.lifecycles import LAUNDRY, collect_lifecycle_errors, install_lifecycle_text
from tests.support.wire import encode_as_avro, encode_as_json

POINTS_LIFECYCLE = f'currencies = ["PTS"]\n{LAUNDRY}'


def build_laundry_order(currency):
    return build_decision("L-DROP", **TERMS | {"currency": currency, "lifecycle": "laundry"})


def build_client_validator(settings):
    return DecisionValidator(get_shipped_catalog(), "decision", partial=True, settings=settings)


@pytest.mark.parametrize("code", ["JPY", "xcg", "DEM", "BGN", "ZWN"])
def test_a_current_or_withdrawn_code_is_accepted(code):
    [decision] = parse_decision_file(encode_as_json(build_decision("F-SUBMIT", currency=code)))

    assert decision.details.currency == code.upper()


@pytest.mark.parametrize("code", ["UDS", "RMB", "btc"])
def test_any_other_code_is_an_error(code):
    [error] = collect_file_errors(encode_as_json(build_decision("F-SUBMIT", currency=code)))

    assert error.startswith(f"line 1: currency is {code.upper()!r}, which is not in ISO 4217")


def test_a_lifecycle_lists_three_capital_letters():
    assert "line 3: currency 'coins' must be three" in str(
        collect_lifecycle_errors(f'currencies = [\n"PTS",\n"coins"]\n{LAUNDRY}')
    )


def test_send_accepts_a_listed_code_only_for_that_lifecycle(ns, tmp_path):
    install_lifecycle_text(ns, POINTS_LIFECYCLE, tmp_path)
    lane = find_lane_for_partition(0)
    ns.produce(0, [encode_as_avro(build_decision("F-SUBMIT", "raw", lane, currency="UDS"))], lane)

    for order in build_laundry_order("UDS"), build_decision("F-SUBMIT", currency="PTS"):
        with pytest.raises(InputError, match="ISO 4217"):
            ns.send([order])
    ns.send_and_process([build_laundry_order("PTS")])

    assert ns.execute_sql("SELECT currency FROM orders ORDER BY 1") == [("PTS",), ("UDS",)]


def test_a_client_rejects_a_code_that_no_lifecycle_lists(ns, tmp_path):
    install_lifecycle_text(ns, POINTS_LIFECYCLE, tmp_path)

    with streams.Client(replace(ns.settings, home=tmp_path)) as client:
        client.submit(build_laundry_order("PTS"))
        with pytest.raises(InputError, match="ISO 4217"):
            client.submit(build_decision("F-SUBMIT", currency="UDS"))


def test_a_client_accepts_a_code_as_soon_as_a_lifecycle_lists_it(ns, tmp_path):
    install_lifecycle_text(ns, LAUNDRY, tmp_path)
    validator = build_client_validator(ns.settings)
    with pytest.raises(InputError, match="ISO 4217"):
        validator.validate_and_encode(None, build_laundry_order("PTS"))

    assert install_lifecycle_text(ns, POINTS_LIFECYCLE, tmp_path) == "laundry"

    assert validator.validate_and_encode(None, build_laundry_order("PTS"))


def test_a_client_that_cannot_read_the_lifecycles_accepts_and_warns_once(ns, caplog):
    validator = build_client_validator(replace(ns.settings, namespace=f"{ns.name}-absent"))

    for _ in range(2):
        assert validator.validate_and_encode(None, build_laundry_order("PTS"))

    assert caplog.text.count("accepted unchecked") == 1
