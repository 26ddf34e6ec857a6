"""Checks single webhook attempts against receivers that misbehave."""

import itertools
import logging
import socket
import ssl
from contextlib import closing
from threading import Event

import pytest
import trustme
from standardwebhooks import Webhook, WebhookVerificationError

from orderlane.schemas.errors import InputError
from orderlane.streams.sinks import deadlines
from orderlane.streams.sinks.config import MAX_TIMEOUT_SECONDS, WebhookConfig
from orderlane.streams.sinks.webhook_client import WebhookClient, parse_retry_after, read_secrets
from tests.support.sinks import OLD_SECRET, SECRET, SECRET_VARIABLES, Receiver, build_response

BODY = '{"name": "辛い"}'.encode()


@pytest.fixture(autouse=True)
def secret_variables(monkeypatch):
    for name, value in SECRET_VARIABLES.items():
        monkeypatch.setenv(name, value)


def open_client(url, timeout=MAX_TIMEOUT_SECONDS):
    keys = {"secret_env": tuple(SECRET_VARIABLES), "timeout_seconds": timeout}
    return closing(WebhookClient("a", WebhookConfig(start="latest", url=url, **keys)))


def send_event(url, timeout=MAX_TIMEOUT_SECONDS, stop=None):
    with open_client(url, timeout) as client:
        return client.send_event("id1", BODY, stop or Event())


def trickle_bytes(receiver, prefix):
    yield prefix
    while not receiver.closed.wait(0.02):
        yield b"x"


def test_request_verifies_with_each_secret_and_logs_no_credentials(caplog):
    caplog.set_level(logging.DEBUG)
    with Receiver() as receiver:
        url = receiver.url.replace("://", "://user:hunter%402@") + "/hooks?key=hunter"
        with open_client(url) as client:
            assert [client.send_event("id1", BODY, Event()) for _ in range(2)] == [None, None]
    first, second = receiver.requests
    for secret in SECRET, OLD_SECRET:
        assert Webhook(secret).verify(first.body, first.headers) == {"name": "辛い"}
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(first.body + b" ", first.headers)
    assert (first.id, first.path) == ("id1", "/hooks?key=hunter")
    assert first.headers["authorization"] == "Basic dXNlcjpodW50ZXJAMg=="
    assert first.client_port == second.client_port
    assert "hunter" not in caplog.text


@pytest.mark.parametrize("status", [301, 302, 307, 308, 400, 410, 429, 500, 503])
def test_other_status_than_2xx_fails_and_no_redirect_is_followed(status):
    response = build_response(status, "location: /other", "retry-after: 7")
    with Receiver(lambda _: response) as receiver:
        failure = send_event(receiver.url)
    assert (failure.reason, failure.retry_after_seconds) == (str(status), 7)
    assert failure.is_unavailable == (status in (429, 503))
    assert len(receiver.requests) == 1


def test_trickled_headers_time_out_and_the_client_recovers():
    with Receiver() as receiver, open_client(receiver.url) as client:
        # Connect first, so that the short timeout applies only to the response.
        assert client.send_event("id1", BODY, Event()) is None
        client.timeout_seconds = 0.5
        receiver.respond = lambda _: trickle_bytes(receiver, b"HTTP/1.1 200 OK\r\nname: ")
        failure = client.send_event("id1", BODY, Event())
        assert (failure.reason, failure.is_unavailable) == ("timeout", False)
        client.timeout_seconds, receiver.respond = MAX_TIMEOUT_SECONDS, lambda _: 200
        assert client.send_event("id1", BODY, Event()) is None


def test_endless_response_body_is_not_awaited():
    headers = b"HTTP/1.1 200 OK\r\n\r\n"
    with Receiver(lambda _: itertools.chain([headers], itertools.repeat(b"x" * 9999))) as receiver:
        assert send_event(receiver.url) is None
        receiver.respond = lambda _: trickle_bytes(receiver, headers)
        assert send_event(receiver.url) is None


def test_stop_ends_an_attempt(monkeypatch):
    monkeypatch.setattr(deadlines, "STOP_GRACE_SECONDS", 0.05)
    stop = Event()
    with Receiver(lambda _: stop.set() or receiver.hang()) as receiver:
        assert send_event(receiver.url, stop=stop).reason == "timeout"


def test_closed_port_is_an_outage_and_invalid_http_is_a_rejection():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        failure = send_event(f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
    assert (failure.reason, failure.is_unavailable) == ("connection", True)
    with Receiver(lambda _: [b"SSH-2.0\r\n\r\n"]) as receiver:
        failure = send_event(receiver.url)
    assert (failure.reason, failure.is_unavailable) == ("protocol", False)


def test_proxy_variables_apply_except_to_loopback_and_no_proxy_hosts(monkeypatch):
    resolve_host = socket.getaddrinfo
    # Resolve every host name to loopback, so that no request leaves the test's own servers.
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *args, **kwargs: resolve_host("127.0.0.1", *args, **kwargs)
    )
    for name in "http_proxy", "https_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with Receiver() as proxy, Receiver() as receiver:
        address = receiver.url.replace("http://127.0.0.1", "hooks.example.test")
        url = f"http://{address}/events"
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        failure = send_event(f"https://{address}")  # The proxy responds to CONNECT with 501.
        assert failure.is_unavailable and "501" in failure.message
        assert send_event(url) is None
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removeprefix("http://"))
        assert (send_event(url), send_event(f"{receiver.url}/events")) == (None, None)
        for entry in "hooks.example.test", address, "other.test, .example.test", "*":
            monkeypatch.setenv("NO_PROXY", entry)
            assert send_event(url) is None
    assert [request.path for request in proxy.requests] == [url]
    assert [request.path for request in receiver.requests] == ["/events"] * 6


def test_certificate_must_be_trusted(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with Receiver(tls=context) as receiver:
        assert "certificate" in send_event(receiver.url).message
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert send_event(receiver.url) is None


@pytest.mark.parametrize(
    ("value", "expected_seconds"),
    [
        *((" 120 ", 120), ("1.5", 1.5), ("9" * 400, 3600), ("-5", 0), ("nan", 0), ("", 0)),
        ("Thu, 01 Jan 1970 00:02:00 GMT", 20),
        ("Thu Jan  1 00:02:00 1970", 20),
        ("Thu, 01 Jan 1970 00:01:00 GMT", 0),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 3600),
        ("Thu, 99 Jan 1970 00:02:00 GMT", 0),
    ],
)
def test_retry_after_is_parsed_and_bounded(value, expected_seconds):
    assert parse_retry_after(value, now=100) == expected_seconds


@pytest.mark.parametrize("value", ["", SECRET[6:], SECRET[:30], f"{SECRET}!", "whsec_" + "é" * 40])
def test_invalid_secret_is_rejected_and_not_quoted(monkeypatch, value):
    monkeypatch.setenv("SINK_SECRET", value)
    with pytest.raises(InputError, match=r"sink a: SINK_SECRET is (invalid|not set)") as raised:
        read_secrets("a", ["SINK_SECRET"])
    assert SECRET[6:20] not in str(raised.value)
