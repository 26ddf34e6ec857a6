"""Inspects and edits the outbox through `Outbox` and `orderlane outbox`."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from orderlane.schemas.errors import NonRetriableError, OrderlaneError, StorageError
from orderlane.streams import Client, Outbox
from orderlane.streams.producer.outbox.storage import Storage
from tests.support.command_line import assert_command_fails, parse_stdout_lines, run_cli_commands
from tests.support.outbox.helpers import (
    build_unique_orders,
    extract_operation_ids,
    get_row_operation_ids,
    read_logged_ids,
    store_without_sending,
)
from tests.support.outbox.sql import on_both_databases

pytestmark = pytest.mark.single_server


@on_both_databases
def test_rows_are_listed_counted_and_removed(settings, outbox, lane):
    assert store_without_sending(settings, decisions := build_unique_orders(502, lane)) == 502
    rows = list(outbox.rows())

    assert outbox.remove({rows[0].sequence, rows[-1].sequence + 1}) == 1

    assert get_row_operation_ids(rows) == extract_operation_ids(decisions)
    assert {(row.phase, row.error) for row in rows} == {("pending", None)}
    assert (list(outbox.rows()), outbox.count()) == (rows[1:], 501)


@on_both_databases
def test_a_rejected_decision_can_be_submitted_again_and_stays_until_discarded(
    shared_ns, create_client, outbox, send_errors, lane
):
    client, [rejected_decision] = create_client(), build_unique_orders(1, lane)
    send_errors[rejected_decision["operation_id"]] = NonRetriableError("permanent error")
    client.submit(rejected_decision)
    client.flush()
    [row] = outbox.rejected()
    send_errors.clear()

    client.submit(row.decision).sent()

    assert read_logged_ids(shared_ns, lane) == extract_operation_ids([rejected_decision])
    assert (row.phase, row.error) == ("rejected", "NonRetriableError: permanent error")
    assert (outbox.remove([row.sequence]), outbox.count(rejected=True)) == (0, 1)
    assert (outbox.discard([row.sequence]), outbox.count(rejected=True)) == (1, 0)


@on_both_databases
def test_namespaces_that_share_an_outbox_share_no_rows_and_no_leader(
    shared_ns, settings, create_client, lane
):
    other = replace(settings, namespace=f"other-{lane}")
    store_without_sending(other, foreign_decisions := build_unique_orders(2, lane))

    storage = Storage(other)
    with closing(storage.database), Outbox(other) as outbox:
        assert storage.acquire_lease()
        create_client().submit_all(own_decisions := build_unique_orders(1, lane))[0].sent()
        assert storage.mark_rows([]), "the other namespace's leader lost its lease"
        assert get_row_operation_ids(outbox.rows()) == extract_operation_ids(foreign_decisions)
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(own_decisions)


@pytest.mark.parametrize("open_outbox", [Client, Outbox])
def test_an_outbox_with_a_newer_format_is_rejected(settings, outbox, tmp_path, open_outbox):
    with closing(sqlite3.connect(tmp_path / "outbox.sqlite")) as connection, connection:
        connection.execute(f'UPDATE "{settings.namespace}.outbox.leader" SET format = format + 1')

    with pytest.raises(OrderlaneError, match="upgrade Orderlane"):
        open_outbox(settings)


def test_a_non_database_file_is_rejected_and_left_unchanged(settings, tmp_path):
    (file := tmp_path / "outbox.sqlite").write_text(content := "my notes\n" * 100)

    with pytest.raises(StorageError, match="not a database"):
        Client(settings)

    assert file.read_text() == content


@on_both_databases
def test_the_command_creates_no_outbox_at_an_unknown_url(shared_ns, settings, tmp_path):
    assert_command_fails(
        shared_ns.run_command("outbox", "--outbox", settings.outbox), 2, "no outbox"
    )

    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_lists_counts_removes_and_sends(
    shared_ns, settings, create_client, send_errors, lane
):
    rejected_decision, *decisions = build_unique_orders(4, lane)
    send_errors[rejected_decision["operation_id"]] = NonRetriableError("permanent error")
    with create_client() as client:
        client.submit(rejected_decision)
    store_without_sending(settings, decisions)

    def run_commands(*commands):
        return run_cli_commands(
            shared_ns, [("outbox", "--outbox", settings.outbox, *command) for command in commands]
        )

    table, lines, count_result, usage_error = run_commands(
        ["--rejected"], ["--json"], ["--count"], ["--send", "--count"]
    )
    assert "NonRetriableError: permanent error" in table.stdout
    assert "3 decisions unsent, 1 rejected" in table.stdout
    assert extract_operation_ids(
        row["decision"] for row in parse_stdout_lines(lines)
    ) == extract_operation_ids(decisions)
    assert count_result.stdout == "3\n"
    assert_command_fails(usage_error, 2, "mutually exclusive")

    remove_result, discard_result = run_commands(
        ["--remove", "3", "--remove", "9"], ["--rejected", "--remove", "1"]
    )
    assert (remove_result.returncode, remove_result.stdout) == (2, "removed 1 decision\n")
    assert (discard_result.returncode, discard_result.stdout) == (0, "removed 1 decision\n")

    [send_result] = run_commands(["--send"])
    assert (send_result.returncode, send_result.stdout) == (0, "sent 2 decisions\n")
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(decisions[::2])
