"""The commands that the console suggests fix the reported problem when run in a shell."""

import html
import re
import shlex
import subprocess

import pytest
from playwright.sync_api import expect

from orderlane.cli.console import suggested_fixes
from tests.support.console import extract_text, find_elements, run_console_server
from tests.support.decisions import build_decision, set_courier
from tests.support.deployment import ORDERLANE
from tests.support.history import JSON_HEADERS, LANES, encode_as_json

SHELL_METACHARACTERS = '-it\'s  "$HOME" `a`\\n\t\u202e!'


def parse_list_items(console, path):
    """Returns (text, commands) for each list item on the page at `path`."""
    return [
        (
            extract_text(list_item),
            [html.unescape(element) for element in find_elements(list_item, "code", "command")],
        )
        for list_item in find_elements(console.fetch_page(path), "li")
    ]


def run_in_shell(ns, command):
    script = f'orderlane() {{ {shlex.join(ORDERLANE)} "$@"; }}\n{command}'
    variables = {
        name: value for name, value in ns.environment.items() if name != "ORDERLANE_NAMESPACE"
    }
    result = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "name", ["plain", "two  spaces", "it's", "-x", "é\n\u00a0a1", SHELL_METACHARACTERS]
)
def test_quoted_argument_round_trips_through_bash(name):
    command = suggested_fixes.format_command("orderlane", "show", name)
    assert command.isprintable()
    script = f'orderlane() {{ printf %s "$2"; }}; {command}'
    assert subprocess.check_output(["bash", "-c", script]) == name.encode()


def test_copied_command_preserves_whitespace(ns, page):
    ns.send_and_process([build_decision("F-READY", "two  spaces", wait_seconds=3600)])
    with run_console_server(ns) as console:
        page.goto(console.build_url("/pending"))
        page.locator(".command").click()
        copied_text = page.evaluate("getSelection().toString()")
    assert "F-READY" in run_in_shell(ns, copied_text)


@pytest.mark.slow
def test_suggested_commands_resume_parked_and_blocked_operations(ns):
    order_fields = {
        "order_id": SHELL_METACHARACTERS,
        "lane": SHELL_METACHARACTERS,
        "tenant": "-t t",
    }
    ns.send_and_process([build_decision("F-SUBMIT", **order_fields)])
    ns.execute_sql("UPDATE order_rows SET open_hold = open_hold + 1")
    message = build_decision("F-MERCHANT-ACCEPT", operation_id=SHELL_METACHARACTERS, **order_fields)
    ns.send_and_process([message, build_decision("F-PREPARE", **order_fields)])
    [(cause,)] = ns.execute_sql(
        "SELECT detail FROM pending_operations WHERE error_class IS NOT NULL"
    )
    with run_console_server(ns) as console:
        console.wait_for_text("2 parked operations")
        (parked_text, commands), (blocked_text, [list_command]) = parse_list_items(
            console, "/pending"
        )
        # The cause quotes the order id, and `extract_text` collapses its double space.
        assert " ".join(cause.split()) in parked_text and "blocked" in blocked_text
        assert "F-PREPARE" in run_in_shell(ns, list_command)
        with ns.run_worker_thread():
            for command in commands:
                run_in_shell(ns, command)
            console.wait_for_text("No waiting or parked operations", "/pending")
    assert ns.execute_sql("SELECT version FROM orders") == [(3,)]


def read_courier_ids(ns):
    return [name for (name,) in ns.execute_sql("SELECT resource_id FROM resource_rows ORDER BY 1")]


def parse_cards(console, path="/dead-letters"):
    """Returns (text, commands) by dead letter id."""
    items = parse_list_items(console, path)
    return {re.search(r"View dead letter (\S+)", item[0])[1]: item for item in items}


@pytest.mark.slow
def test_each_printed_dead_letter_command_succeeds_and_affects_only_its_letter(ns):
    decisions = {name: set_courier(1, name, LANES[0]) for name in "abcde"}
    decisions["e"]["metadata"] = {"padding": "x" * 20_000}
    values = [value for decision in decisions.values() for value in encode_as_json(decision)]
    ns.produce(1, [*values, b"noise", None], headers=JSON_HEADERS)
    ns.send_and_process([decisions["c"], {**decisions["d"], "capacity": 2}])
    with run_console_server(ns) as console, ns.run_worker_thread():
        cards = parse_cards(console)
        assert [text.split()[1] for text, _ in cards.values()] == [
            *("resendable", "resendable", "answered", "conflicting"),
            *("partition", "unreadable", "unreadable"),
        ]
        assert [len(commands) for _, commands in cards.values()] == [2, 2, 1, 1, 2, 1, 1]
        details = ns.execute_sql("SELECT kafka_offset, detail FROM dead_letters")
        assert all(detail in cards[f"1:{offset}"][0] for offset, detail in details)
        assert "resendable" in extract_text(console.fetch_page("/dead-letter", id="1:5"))

        run_in_shell(ns, cards["1:1"][1][0])
        ns.wait_until_idle()
        assert read_courier_ids(ns) == ["a", "c", "d"]
        assert list(parse_cards(console)) == list(cards)[1:]
        for letter_id, (_, commands) in cards.items():
            for command in commands:
                run_in_shell(ns, command)
            assert list(parse_cards(console, "/dead-letters?status=dismissed"))[-1] == letter_id

        assert read_courier_ids(ns) == ["a", "b", "c", "d"]
        assert "No open dead letters" in console.fetch_page("/dead-letters")
        assert [status.dead_letters for status in ns.get_status()] == [0, 0]
    ns.assert_consistent()


def read_all_pages(console, path):
    """Follows the Next page links, and returns the text of each page and of each item."""
    pages, items = [], []
    while path:
        page = console.fetch_page(path)
        assert ("First page" in page) == bool(pages)
        pages.append(extract_text(page))
        items += map(extract_text, find_elements(page, "li"))
        link = re.search(r'href="([^"]*)" rel="next"', page)
        path = link and html.unescape(link[1])
    return pages, items


def test_lists_page_through_every_item_and_serve_whole_values(ns):
    value = b"<script>\xff" + b"x" * 70_000
    ns.produce(0, [b"noise"] * 50)
    ns.produce(1, [*[b"noise"] * 50, value], key=b"<b>key")
    ns.send_and_process(
        [build_decision("F-READY", f"o{index}", wait_seconds=3600) for index in range(101)]
    )
    ns.execute_sql("UPDATE pending_rows SET status = 'parked' WHERE order_id = 'o100'")
    ns.execute_sql(
        "UPDATE pending_rows SET recorded_at = recorded_at - 19800e6 WHERE order_id = 'o7'"
    )
    with run_console_server(ns) as console:
        pages, items = read_all_pages(console, "/pending")
        assert [item.split()[2] for item in items] == [
            f"o{index}" for index in (100, 7, *range(7), *range(8, 100))
        ]
        assert "1 parked and 100 waiting" in pages[0] and "shows 1 of 101" in pages[2]
        assert "5 h ago" in items[1] and "h ago" not in items[2]

        pages, items = read_all_pages(console, "/dead-letters")
        assert [re.search(r"letter (\d+:\d+)", item)[1] for item in items] == [
            *(f"0:{offset}" for offset in range(1, 51)),
            *(f"1:{offset}" for offset in range(1, 52)),
        ]
        assert "101 open 0 dismissed" in pages[0] and "shows 50 of 101" in pages[1]
        assert "x… Truncated: these are the first 160 of the value's 70,009 bytes" in items[-1]
        assert "Truncated" not in items[0]

        page = console.fetch_page("/dead-letter", id="1:51")
        assert "&lt;script&gt;\\xff" in page and "&lt;b&gt;key" in page
        assert "the first 65,536 of the value's 70,009 bytes" in extract_text(page)
        for part, content in ("value", value), ("key", b"<b>key"):
            response = console.get("/dead-letter.bin", id="1:51", part=part)
            assert response.data == content
            assert response.headers["Content-Type"] == "application/octet-stream"
            assert response.headers["Content-Disposition"].startswith("attachment;")
        for path, expected_text in (
            ("/dead-letter?id=1:51:1", "Dead letter 1:51:1 does not exist"),
            ("/dead-letter?id=99999:1", "Dead letter 99999:1 does not exist"),
            ("/dead-letter", "expected PARTITION:OFFSET"),
            ("/dead-letter.bin?id=0:1&part=key", "The key of dead letter 0:1 is null"),
            ("/dead-letter.bin?id=0:1&part=reason", "expected value or key"),
            ("/dead-letters?status=all", "expected open or dismissed"),
            ("/pending?after=1.2", "Next page link"),
        ):
            response = console.get(path)
            assert response.status == 400, path
            assert expected_text in extract_text(response.data.decode())
        cursor = ".".join(["9" * 18] * 4)
        assert "shows 0 of 101" in console.fetch_page("/dead-letters", after=cursor)


@pytest.mark.slow
def test_open_pages_refresh_without_a_reload(ns, page):
    with run_console_server(ns) as console:
        page.goto(console.build_url("/dead-letters"))
        expect(page.locator("main")).to_contain_text("No open dead letters")
        ns.produce(0, [b"noise"])
        ns.process()
        expect(page.locator(".bytes")).to_have_text("noise")
        page.goto(console.build_url("/pending"))
        expect(page.locator("main")).to_contain_text("No waiting or parked operations")
        ns.send_and_process([build_decision("F-READY", wait_seconds=3600)])
        expect(page.locator("main")).to_contain_text("0 parked and 1 waiting")
