"""Tests `show`, `status` and `verify` as subprocesses."""

from tests.support.command_line import (
    assert_command_fails,
    format_json_lines,
    parse_stdout_lines,
    run_cli_commands,
)
from tests.support.decisions import (
    HAPPY_PATH,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)


def test_show_prints_order_details_and_rejects_an_ambiguous_id(ns):
    ns.send_and_process(
        [set_courier(), *build_decisions(HAPPY_PATH), build_decision("F-SUBMIT", lane="pankow")]
    )

    table, json_result, ambiguous_result, unknown_result = run_cli_commands(
        ns,
        [
            ("show", "o", "--lane", "mitte"),
            ("show", "o", "--lane", "pankow", "--json"),
            ("show", "o"),
            ("show", "nobody"),
        ],
    )

    assert (table.returncode, table.stderr) == (0, "")
    assert [word for word in table.stdout.split() if word in HAPPY_PATH] == HAPPY_PATH
    assert {"settled", "3399", "ramen", "clearing"} <= set(table.stdout.split())
    [details] = parse_stdout_lines(json_result)
    assert (details["order"]["lane"], details["order"]["open_hold"]) == ("pankow", 3399)
    assert [entry["amount"] for entry in details["ledger_entries"]] == [-3399, 3399]
    assert_command_fails(ambiguous_result, 2, "mitte", "pankow")
    assert_command_fails(unknown_result, 2, "nobody")


def test_status_shows_lag_and_dead_letters_by_partition(ns):
    ns.produce(1, [b"?"])
    ns.process()
    ns.send(build_decisions(HAPPY_PATH[:3], lane=find_lane_for_partition(0)))

    table, json_result = run_cli_commands(ns, [("status",), ("status", "--json")])

    [partitions] = parse_stdout_lines(json_result)
    assert [(partition["lag"], partition["dead_letters"]) for partition in partitions] == [
        (3, 0),
        (0, 1),
    ]
    assert (table.returncode, table.stderr) == (0, "")
    header, *rows, hint = table.stdout.splitlines()
    assert [row.split()[header.split().index("LAG")] for row in rows] == ["3", "0"]
    assert "no processor is running" in hint


def test_verify_requires_consistent_rows_and_ready_requires_no_open_order(ns):
    ns.send([build_decision("F-SUBMIT", "lunch")])
    process_result = ns.run_command("process", "--until-idle")
    assert (process_result.returncode, process_result.stdout) == (0, "")

    verify_result, not_ready = run_cli_commands(ns, [("verify",), ("verify", "--ready")])
    assert (verify_result.returncode, not_ready.returncode) == (0, 1)
    assert "verify passed" in verify_result.stdout
    assert "lunch" in not_ready.stdout

    ns.send_and_process([build_decision("F-CANCEL-C", "lunch")])
    assert ns.run_command("verify", "--ready").returncode == 0

    ns.execute_sql("UPDATE order_rows SET open_hold = 1")
    corrupt_result = ns.run_command("verify", "--json")
    assert corrupt_result.returncode == 1
    assert {
        finding["order_id"] for finding in parse_stdout_lines(corrupt_result)[0]["findings"]
    } == {"lunch"}


def test_control_characters_in_user_text_are_escaped(ns):
    text = "[red]x\x1b[2J\x07\r\n\x9b\u202e"
    escaped_text = r"[red]x\x1b[2J\x07\r\n\x9b\u202e"
    line = {"sku": text, "quantity": 1, "unit_price": 500}
    names = {"operation_id": text, "tenant": text, "merchant_id": text, "customer_id": text}
    decisions = [build_decision("F-SUBMIT", text, text, lines=[line], **names)]

    with ns.run_worker_thread():
        send_result = ns.run_command("send", "-", "--wait", input=format_json_lines(decisions))
    tables = [send_result, *run_cli_commands(ns, [("show", text), ("verify", "--ready")])]
    errors = [
        ns.run_command("send", text),
        ns.run_command("send", "-", input=format_json_lines([build_decision(text)])),
    ]

    assert [result.returncode for result in (*tables, *errors)] == [0, 0, 1, 2, 2]
    for result in tables:
        assert escaped_text in result.stdout
    for result in *tables, *errors:
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()
