"""Tests Confluent's GUIDs, Redpanda's 403 and a minimal private CA, against a mock registry."""

import json
import ssl
import subprocess
from dataclasses import replace
from uuid import UUID

import pytest

from orderlane import streams
from orderlane.schemas.errors import UnavailableError, Undecodable
from orderlane.streams.kafka.registry import get_schema_registry
from tests.support.decisions import (
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
)
from tests.support.foreign import FLAT_SCHEMA, encode_with_schema
from tests.support.mock_registry import serve_registry
from tests.support.wire import SCHEMA, encode_as_avro, encode_as_json

pytestmark = pytest.mark.single_server

OWN_GUID, FLAT_GUID = UUID(int=2**100 + 1), UUID(int=2**100 + 2)
OWN_BY_GUID, FLAT_BY_GUID = (b"\1" + guid.bytes for guid in (OWN_GUID, FLAT_GUID))
FLAT_BY_ID, UNKNOWN_BY_ID = b"\0\0\0\0\2", b"\0\0\0\0\x09"
FLAT_BODY = encode_with_schema(FLAT_SCHEMA, build_decision("F-SUBMIT"))
FORBIDDEN_RESPONSE = 403, {"error_code": 403, "message": "Forbidden (missing required ACLs)"}
SCHEMAS = {
    "ids/1": SCHEMA,
    "ids/2": FLAT_SCHEMA,
    f"guids/{OWN_GUID}": SCHEMA,
    f"guids/{FLAT_GUID}": FLAT_SCHEMA,
}


def get_response(path):
    if path.startswith("/subjects/"):
        return 200, {"id": 1}
    schema = SCHEMAS.get(path.removeprefix("/schemas/"))
    return (200, {"schema": json.dumps(schema)}) if schema else FORBIDDEN_RESPONSE


def read_value(url, value):
    return get_schema_registry(streams.Settings(schema_registry=url)).decode_value(value)


def build_headers(prefix):
    return [("__value_schema_id", prefix)]


@pytest.mark.parametrize("prefix", [UNKNOWN_BY_ID, b"\1" + bytes(16)])
def test_a_forbidden_id_is_a_dead_letter_if_our_own_schema_is_readable(prefix):
    with serve_registry(get_response) as url, pytest.raises(Undecodable, match="HTTP 403"):
        read_value(url, prefix + FLAT_BODY)


@pytest.mark.parametrize(
    "subject_response", [FORBIDDEN_RESPONSE, (200, {"id": 1}), (404, {"error_code": 40401})]
)
def test_a_forbidden_id_is_an_outage_otherwise(subject_response):
    def deny_schema_requests(path):
        return subject_response if path.startswith("/subjects/") else FORBIDDEN_RESPONSE

    with (
        serve_registry(deny_schema_requests) as url,
        pytest.raises(UnavailableError, match="denied access"),
    ):
        read_value(url, FLAT_BY_ID + FLAT_BODY)


def test_unknown_attributes_of_a_schema_response_are_ignored():
    def add_rule_set(path):
        status, body = get_response(path)
        return status, body | {"ruleSet": {"domainRules": [{"name": "rule", "kind": "OTHER"}]}}

    with serve_registry(add_rule_set) as url:
        assert read_value(url, FLAT_BY_ID + FLAT_BODY)["action"] == "F-SUBMIT"


def test_a_transient_denial_is_retried():
    denials = [FORBIDDEN_RESPONSE]

    with serve_registry(lambda path: denials.pop() if denials else get_response(path)) as url:
        assert read_value(url, FLAT_BY_ID + FLAT_BODY)["action"] == "F-SUBMIT"


@pytest.mark.slow
def test_a_guid_is_a_dead_letter_on_a_real_registry_without_guids(registry):
    with pytest.raises(Undecodable):
        read_value(registry, FLAT_BY_GUID + FLAT_BODY)


def test_guids_and_headers_are_decoded_and_an_unknown_id_does_not_block(ns):
    lane = find_lane_for_partition(0)
    steps = build_decisions([*MERCHANT_ACTIONS, "F-CANCEL-S"], lane=lane)
    ns.produce(
        0,
        [UNKNOWN_BY_ID + FLAT_BODY, FLAT_BY_GUID + encode_with_schema(FLAT_SCHEMA, steps[0])],
        lane,
    )
    ns.produce(0, [encode_with_schema(SCHEMA, steps[1])], lane, build_headers(OWN_BY_GUID))
    # The last two values are self-describing, so their schema header is stale.
    values = (
        encode_with_schema(FLAT_SCHEMA, steps[2]),
        encode_as_avro(steps[3]),
        encode_as_json(steps[4]),
    )
    ns.produce(0, values, lane, build_headers(FLAT_BY_ID))

    with serve_registry(get_response) as url:
        ns.settings = replace(ns.settings, schema_registry=url)
        ns.process()
        ns.assert_consistent()

    assert [outcome.status for outcome in ns.read_outcomes()] == ["dead_letter"] + ["applied"] * 5


def test_a_dead_letter_with_its_guid_in_a_header_is_resent(ns):
    lane = find_lane_for_partition(0)
    body = encode_with_schema(FLAT_SCHEMA, build_decision("F-SUBMIT", lane=lane))
    ns.produce(0, [body], lane, build_headers(FLAT_BY_GUID))
    ns.process()

    with serve_registry(get_response) as url:
        ns.settings = replace(ns.settings, schema_registry=url)
        [dead_letter] = streams.dead_letters(resend=True, settings=ns.settings)
        ns.process()
        ns.assert_consistent()

    assert (dead_letter.reason, dead_letter.standing) == ("unknown_encoding", "resent")
    assert ns.execute_sql("SELECT value FROM dead_letters") == [(body,)]
    assert ns.execute_sql("SELECT state FROM orders") == [("submitted",)]


def test_a_private_ca_without_key_usage_is_trusted_with_ssl_cert_file(tmp_path, monkeypatch):
    request = "openssl req -x509 -newkey ed25519 -noenc -subj /CN={0} -keyout {0}.key -out {0}.pem"
    signing_options = " -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
    for command in request.format("ca"), request.format("server") + signing_options:
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")

    with serve_registry(get_response, tls) as url:
        with pytest.raises(UnavailableError, match="certificate"):
            read_value(url, FLAT_BY_ID + FLAT_BODY)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

        assert read_value(url, FLAT_BY_ID + FLAT_BODY)["action"] == "F-SUBMIT"
