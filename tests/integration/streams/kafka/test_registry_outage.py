"""A registry outage or an invalid registry response never makes a record a dead letter."""

import json
import logging
import socket
import ssl
from base64 import b64encode
from dataclasses import replace

import pytest
import trustme

from orderlane import streams
from orderlane.schemas.errors import UnavailableError
from orderlane.streams.kafka import registry as registry_module
from orderlane.streams.kafka.registry import Registry
from tests.support.command_line import assert_command_fails, format_json_lines, run_cli_commands
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import wait_until
from tests.support.foreign import FLAT_SCHEMA, encode_with_schema
from tests.support.registry import RegistryProxy, build_http_response, register_schema

pytestmark = pytest.mark.single_server

FAILURE_RESPONSES = {
    "a closed connection": b"",
    "no HTTP": b"hello\r\n\r\n",
    "a truncated body": build_http_response(200, '{"schema": "a long one"}')[:-9],
    "an error": build_http_response(500, '{"error_code": 50001, "message": "store"}'),
    "too many requests": build_http_response(429, ""),
    "a gateway's 404": build_http_response(404, "<html>Not Found</html>"),
    "a login page": build_http_response(200, "<html>Sign in</html>"),
    "a long login page": build_http_response(200, "<html>" + " " * 2_000_000),
    "a redirect": build_http_response(302, ""),
    "a list": build_http_response(200, "[1]"),
    "no credentials": build_http_response(401, '{"error_code": 401}'),
}


@pytest.fixture
def proxy(registry):
    with RegistryProxy(registry) as proxy:
        yield proxy


@pytest.fixture
def value(registry):
    return register_schema(registry, FLAT_SCHEMA) + encode_with_schema(
        FLAT_SCHEMA, build_decision("F-SUBMIT")
    )


@pytest.mark.parametrize("reply", FAILURE_RESPONSES.values(), ids=FAILURE_RESPONSES)
def test_a_failure_is_an_outage_and_is_not_cached(proxy, value, reply):
    reader, proxy.reply = Registry(proxy.url), reply

    with pytest.raises(UnavailableError, match="schema registry"):
        reader.decode_value(value)
    proxy.reply = None

    assert reader.decode_value(value)["action"] == "F-SUBMIT"


def test_a_response_timeout_is_an_outage(value, monkeypatch):
    monkeypatch.setattr(registry_module, "REQUEST_TIMEOUT_SECONDS", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as unresponsive_server,
        pytest.raises(UnavailableError),
    ):
        Registry(f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}").decode_value(value)


def test_a_private_ca_is_trusted_only_with_ssl_cert_file(registry, value, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)

    with RegistryProxy(registry, tls) as proxy, authority.cert_pem.tempfile() as path:
        proxy.reply = build_http_response(200, json.dumps({"schema": json.dumps(FLAT_SCHEMA)}))
        with pytest.raises(UnavailableError, match="certificate"):
            Registry(proxy.url).decode_value(value)
        monkeypatch.setenv("SSL_CERT_FILE", path)

        assert Registry(proxy.url).decode_value(value)["action"] == "F-SUBMIT"


@pytest.mark.parametrize("path", ["", "/apis", "/apis/ccompat/v6/subjects", "/apis/registry/v2"])
def test_a_wrong_base_url_is_an_outage(registry, value, path):
    with pytest.raises(UnavailableError):
        Registry(registry.removesuffix("/apis/ccompat/v6") + path).decode_value(value)


def test_processing_retries_an_outage_and_queries_the_registry_only_for_a_new_id(
    registry_ns, registry, proxy, caplog
):
    ns, steps = registry_ns, build_decisions(MERCHANT_ACTIONS)
    caplog.set_level(logging.WARNING, "orderlane")

    with ns.run_worker_thread(settings=replace(ns.settings, schema_registry=proxy.url)):
        ns.send(steps[:1], wait=True)
        proxy.reply = b""
        ns.send(steps[1:2], wait=True)
        ns.produce(
            0,
            [register_schema(registry, FLAT_SCHEMA) + encode_with_schema(FLAT_SCHEMA, steps[2])],
            "mitte",
        )
        ns.send(steps[3:])
        wait_until(lambda: caplog.text.count("schema registry") >= 3)
        assert len(ns.read_outcomes()) == 2
        proxy.reply = None
        ns.wait_until_idle()

    assert [(outcome.action, outcome.status) for outcome in ns.read_outcomes()] == [
        (action, "applied") for action in MERCHANT_ACTIONS
    ]
    ns.assert_consistent()


def test_a_client_keeps_its_decisions_through_an_outage(registry_ns, proxy, tmp_path):
    ns, proxy.reply = registry_ns, b""

    with streams.Client(replace(ns.settings, schema_registry=proxy.url, home=tmp_path)) as producer:
        receipt = producer.submit(build_decision("F-SUBMIT"))
        wait_until(lambda: proxy.requests)
        proxy.reply = None
        with ns.run_worker_thread():
            assert receipt.outcome(90).status == "applied"


@pytest.mark.slow
def test_the_urls_password_is_sent_and_never_printed(registry_ns, proxy):
    ns, url = registry_ns, proxy.url.replace("//", "//shop:s3cret%2F%40ö@")
    ns.send_and_process([build_decision("F-SUBMIT")])
    proxy.reply = FAILURE_RESPONSES["no credentials"]
    commands = [["init"], ["send", "-"], ["process", "--workers", "2"], ["replay"], ["rebuild"]]

    results = run_cli_commands(
        ns,
        [[*command, "--schema-registry", url] for command in commands],
        format_json_lines(build_decisions(MERCHANT_ACTIONS)),
    )

    for result in results:
        assert_command_fails(result, 1, "rejected the credentials")
        assert "s3cret" not in result.stderr
    assert b"Basic " + b64encode("shop:s3cret/@ö".encode()) in b"".join(proxy.requests)
    assert "s3cret" not in repr(replace(ns.settings, schema_registry=url))
