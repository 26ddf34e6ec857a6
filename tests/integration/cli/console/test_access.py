"""Tests the console's access control, request validation, startup and shutdown."""

import base64
import re
import secrets
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest

from orderlane.cli.console.server import serve_console
from orderlane.schemas.errors import InputError, OrderlaneError
from tests.support.console import (
    Console,
    extract_text,
    parse_html_table,
    parse_state_counts,
    run_console_server,
)
from tests.support.deployment import wait_until

TOKEN = "a token: of some length é"
PATHS = [
    *("/", "/pending", "/dead-letters", "/balances", "/balances.csv"),
    *("/search?q=m", "/order?id=full", "/static/console.css"),
]


def build_basic_auth_header(password):
    return {"Authorization": "Basic " + base64.b64encode(f"any:{password}".encode()).decode()}


def test_console_listens_on_loopback_and_exits_on_sigterm(populated_namespace):
    child = populated_namespace.start_process(
        "console", "--port", "0", stdout=subprocess.PIPE, text=True
    )
    console = Console(child.stdout.readline().strip())
    assert "full" in console.fetch_page("/order", id="full")
    sockets = psutil.Process(child.pid).net_connections()
    assert [
        connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN
    ] == ["127.0.0.1"]
    child.terminate()
    assert child.wait() == 0


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:8642"])
def test_loopback_host_header_is_accepted(console, host):
    assert console.get("/pending", headers={"Host": host}).status == 200


@pytest.mark.parametrize("host", ["a.test", "localhost.a.test", "127.0.0.1.a.test:80", ""])
def test_non_loopback_host_header_is_rejected(console, host):
    assert {console.get(path, headers={"Host": host}).status for path in PATHS} == {400}


@pytest.mark.parametrize(("host", "token"), [("0.0.0.0", None), ("", None), ("127.0.0.1", "short")])
def test_missing_or_short_token_is_rejected_at_startup(populated_namespace, host, token):
    with (
        pytest.raises(InputError, match="ORDERLANE_CONSOLE_TOKEN"),
        serve_console(populated_namespace.settings, host, 0, token),
    ):
        pass


def test_every_page_requires_the_configured_token(populated_namespace):
    valid_headers = [
        build_basic_auth_header(TOKEN),
        {"Authorization": f"Bearer {TOKEN}".encode(), "Host": "proxy.test"},
    ]
    invalid_headers = [
        {},
        build_basic_auth_header(""),
        build_basic_auth_header(TOKEN[:-1]),
        build_basic_auth_header(f"{TOKEN}x"),
    ]
    invalid_headers += [
        {"Authorization": authorization}
        for authorization in ("Bearer", "Bearer no", "Basic é", "Basic A")
    ]
    with run_console_server(populated_namespace, TOKEN) as console:
        for path in PATHS:
            assert {console.get(path, headers=headers).status for headers in valid_headers} == {200}
            assert {console.get(path, headers=headers).status for headers in invalid_headers} == {
                401
            }
        assert console.get("/").headers["WWW-Authenticate"].startswith("Basic ")
        assert console.get("/healthz").data == b"serving\n"


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_write_methods_return_405(console, method):
    assert {console.get(path, method).status for path in PATHS} == {405}


def test_every_response_has_the_content_security_policy(console):
    for path in *PATHS, "/nowhere", "/order":
        assert "default-src 'none'" in console.get(path).headers["Content-Security-Policy"]


def test_console_requires_only_select_privileges(populated_namespace):
    role, password = f"{populated_namespace.name}_reader", secrets.token_hex()
    populated_namespace.execute_sql(f"""
        CREATE ROLE {role} LOGIN PASSWORD '{password}';
        GRANT USAGE ON SCHEMA {populated_namespace.name} TO {role};
        GRANT SELECT ON ALL TABLES IN SCHEMA {populated_namespace.name} TO {role}
    """)
    url = urlsplit(populated_namespace.settings.database)
    url = url._replace(netloc=f"{role}:{password}@{url.hostname}:{url.port}")
    with run_console_server(populated_namespace, database=url.geturl()) as console:
        assert {console.get(path).status for path in PATHS} == {200}
        console.wait_for_text("No processor owns")
        console.wait_for_text("By merchant", "/balances", **{"from": "2020-01-01"})
        wait_until(lambda: any(parse_state_counts(console.fetch_page("/")).values()))


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/search?q=a%00", "NUL"),
        ("/order?id=a%00", "NUL"),
        ("/order?id=full&lane=%00", "NUL"),
        ("/balances?tenant=%00", "NUL"),
        ("/balances.csv?lane=%00", "NUL"),
        ("/order", "No rows are stored"),
        ("/order?id=%ff%ed%a0%80", "No rows are stored"),
        ("/order?id=full&tenant=nobody", "No rows are stored"),
        ("/balances?from=yesterday", "YYYY-MM-DD"),
        ("/balances?from=2027-02-30", "YYYY-MM-DD"),
        ("/balances.csv?to=9999-12-31", "YYYY-MM-DD"),
        ("/balances?from=2027-01-02&to=2027-01-01", "to=2027-01-01 is before from=2027-01-02"),
        ("/balances?account=x", "is 'x'; expected one of"),
        ("/search?q=HUGE", "characters"),
        ("/order?id=HUGE", "characters"),
        ("/balances?lane=HUGE", "characters"),
    ],
)
def test_invalid_parameter_returns_400_with_the_cause(console, path, cause):
    response = console.get(path.replace("HUGE", "x" * 20_000))
    assert response.status == 400
    assert cause in (text := extract_text(response.data.decode()))
    assert len(text) < 1000


@pytest.mark.parametrize("path", ["/nowhere", "/static/%00", "/static/%2e%2e/server.py", "/%ff"])
def test_unknown_path_returns_404(console, path):
    assert console.get(path).status == 404


@pytest.mark.parametrize(
    ("operation", "status"), [("first-in-lane", "waiting"), ("rejected-in-lane", "rejected")]
)
def test_an_operation_is_found_in_a_lane_that_has_no_order(console, operation, status):
    [row] = parse_html_table(console.fetch_page("/search", q=operation), "Operations")
    assert row[1] == status


@pytest.mark.parametrize("name", ["", " ", "Full", "%", "ful"])
def test_search_requires_an_exact_id(console, name):
    assert "No match for this id" in console.fetch_page("/search", q=name)


def test_port_in_use_error_includes_the_port(populated_namespace):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with (
            pytest.raises(OrderlaneError, match=rf"{port}: Address already in use.*--port"),
            run_console_server(populated_namespace, port=port),
        ):
            pass


def test_missing_namespace_fails_at_startup(empty_ns):
    with pytest.raises(OrderlaneError, match="orderlane init"), run_console_server(empty_ns):
        pass


@pytest.mark.slow
def test_demo_serves_the_console_under_load_until_sigterm(empty_ns):
    options = {"stdout": subprocess.PIPE, "text": True}
    child = empty_ns.start_process("demo", "--console", "--home", empty_ns.servers.home, **options)
    line = next(line for line in child.stdout if "The console is at" in line)
    child_processes = psutil.Process(child.pid).children()
    try:
        console = Console(re.search(r"http://\S+", line)[0])
        initial_count = sum(
            parse_state_counts(console.wait_for_text("Healthy, and applying")).values()
        )
        wait_until(
            lambda: sum(parse_state_counts(console.fetch_page("/")).values()) > initial_count
        )
    finally:
        child.send_signal(signal.SIGTERM)
    assert child.wait(90) == 0
    assert child_processes and not any(process.is_running() for process in child_processes)
