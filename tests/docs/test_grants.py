"""Tests the grants in docs/how-to/production.md by running the commands as real roles."""

import secrets
import subprocess
from dataclasses import replace

import psycopg
import pytest

from orderlane import streams
from tests.support.api import run_api_thread
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import wait_until
from tests.support.fault_injection import delete_records, delete_topic
from tests.support.manual import extract_code_blocks, fetch_url, read_doc_page, split_doc_sections
from tests.support.releases import load_database, load_topics

ROLES = "owner", "processor", "watcher", "reader", "client"


def confirm_plan(_):
    return True


def create_roles(empty_ns):
    """Returns the settings of each role, and the grants that must follow `init`."""
    text = split_doc_sections(read_doc_page("docs/how-to/production.md"))["PostgreSQL roles"]
    text = text.replace("orderlane", empty_ns.name).replace("DATABASE shop", "DATABASE orderlane")
    sql_before_init, sql_after_init = extract_code_blocks(text, "sql")
    empty_ns.execute_sql(sql_before_init)
    settings_by_role, server = {}, empty_ns.settings.database.partition("@")[2]
    for role in ROLES:
        name, password = f"{empty_ns.name}_{role}", secrets.token_hex(16)
        empty_ns.execute_sql(f"ALTER ROLE {name} PASSWORD '{password}'")
        url = f"postgresql://{name}:{password}@{server}"
        settings_by_role[role] = replace(empty_ns.settings, database=url, outbox=url)
    return settings_by_role, sql_after_init


@pytest.fixture
def roles(empty_ns):
    """Returns the settings of each role, for a namespace that the owner role created."""
    settings_by_role, sql_after_init = create_roles(empty_ns)
    streams.init(1, settings=settings_by_role["owner"])
    empty_ns.partitions = range(1)
    empty_ns.execute_sql(sql_after_init)
    return settings_by_role


def test_each_role_has_only_the_privileges_that_its_commands_need(empty_ns, roles):
    owner, processor, watcher, reader, client = (roles[role] for role in ROLES)
    watcher_options = {"env": empty_ns.environment | {"ORDERLANE_DATABASE": watcher.database}}
    policies = empty_ns.start_process(
        "policies", "--timers", "--dispatch", "--settle", **watcher_options
    )
    console = empty_ns.start_process(
        "console", "--port", "0", stdout=subprocess.PIPE, text=True, **watcher_options
    )

    def run_query(settings, statement):
        with psycopg.connect(
            settings.database, options=f"-c search_path={empty_ns.name}"
        ) as session:
            return session.execute(statement).fetchall()

    with empty_ns.run_worker_thread(settings=processor), streams.Client(client) as producer:
        empty_ns.produce(0, [b"no decision"])
        decisions = [
            set_courier(),
            *build_decisions(HAPPY_PATH[:-1]),
            build_decision("F-SUBMIT", "open"),
        ]
        assert producer.submit_all(decisions)[-1].outcome().status == "applied"
        wait_until(lambda: streams.show("o", settings=watcher).order["state"] == "settled")
        streams.cleanup("default", order_id="open", confirm=confirm_plan, settings=watcher)
        assert streams.show("open", settings=watcher).order["state"] == "cancelled_system"
        assert streams.resume(all=True, settings=watcher) == []
        with run_api_thread(empty_ns, settings=watcher) as api:
            response = api.submit(decisions[0], headers={"Prefer": "wait=60"})
            assert (response.status_code, response.json()["duplicate"]) == (200, True)
            for path in (
                "/v1/orders",
                "/v1/lanes/mitte/orders/o",
                f"/v1/lanes/mitte/operations/{decisions[1]['operation_id']}",
                "/v1/lanes/mitte/merchants/m",
                f"/v1/lanes/mitte/couriers/{decisions[0]['courier_id']}",
                "/v1/lanes/mitte/merchants/m/statement?from=2020-01-01&to=now",
            ):
                assert api.get(path).status_code == 200, path
    policies.kill()

    assert streams.verify(settings=watcher).passed and streams.replay(settings=watcher).passed
    assert [partition.dead_letters for partition in streams.status(settings=watcher)] == [1]
    assert len(streams.dead_letters(resend=True, settings=watcher)) == 1
    assert streams.watermark(tenant="default", settings=watcher)
    assert streams.pending(settings=watcher) == streams.weaknesses(settings=watcher) == []
    assert "F-SETTLE" in fetch_url(console.stdout.readline().strip() + "search?q=o")
    with streams.Outbox(client, create=False) as outbox:
        assert outbox.count() == 0
    assert run_query(
        reader, "SELECT sum(amount) FROM ledger_entries WHERE account = 'merchant'"
    ) == [(3100,)]
    for query in extract_code_blocks(
        split_doc_sections(read_doc_page("docs/reference/sql.md"))["Month end"], "sql"
    ):
        run_query(reader, query.replace("orderlane.", ""))

    for settings, statement in (
        (processor, "DROP TABLE replaced_rows"),
        (watcher, "DELETE FROM fact_rows"),
        (reader, "SELECT * FROM fact_rows"),
        (client, f"SELECT * FROM {empty_ns.name}.orders"),
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            run_query(settings, statement)

    empty_ns.execute_sql("UPDATE order_rows SET open_hold = 1 WHERE order_id = 'o'")
    assert len(streams.rebuild(repair=True, settings=owner).repaired) == 1
    empty_ns.send([set_courier()])
    topic = empty_ns.settings.decisions_topic
    delete_records(empty_ns, topic, 0, empty_ns.cluster.get_end_offsets(topic, [0])[0])
    streams.skip(0, confirm=confirm_plan, settings=owner)
    delete_topic(empty_ns, topic)
    streams.adopt(confirm=confirm_plan, settings=owner)
    assert empty_ns.execute_sql(
        "SELECT command, operator FROM interventions ORDER BY generation"
    ) == [(command, f"{empty_ns.name}_owner") for command in ("skip", "adopt")]


@pytest.mark.slow
def test_the_grants_cover_the_tables_and_views_that_a_migration_adds(empty_ns):
    ns = empty_ns
    roles, sql_after_init = create_roles(ns)
    load_topics(ns, "v0.1")
    load_database(ns, "v0.1", role=f"{ns.name}_owner")

    assert streams.init(outcome_version=2, settings=roles["owner"]).migrated
    ns.execute_sql(sql_after_init)

    payment = {"merchant_id": "m", "currency": "EUR", "amount": 5}
    payouts = build_decisions(["PAY-IN", "PAYOUT"], None, **payment)
    ns.send([set_courier(), *build_decisions(HAPPY_PATH, "new"), *payouts])
    ns.process(settings=roles["processor"])
    assert streams.verify(settings=roles["watcher"]).findings == []
    with psycopg.connect(roles["reader"].database) as connection:
        for view in "order_charges", "party_entries", "balances", "payouts":
            assert connection.execute(f"TABLE {ns.name}.{view}").fetchone()
