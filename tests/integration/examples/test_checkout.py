"""Tests that examples/checkout.py stores a row and submits its order atomically."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from threading import Event

import pytest
from sqlalchemy import NullPool, create_engine, text
from urllib3.exceptions import HTTPError

from orderlane import streams
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.services import WebService, build_checkout_request
from tests.support.subscribers import LANES


def prepare_database_url(kind, ns, directory):
    if kind == "sqlite":
        return f"sqlite:///{directory}/checkout.sqlite"
    ns.execute_sql(f"CREATE DATABASE {ns.name}")
    server = ns.settings.database.replace("postgresql:", "postgresql+psycopg:").rpartition("/")[0]
    return f"{server}/{ns.name}"


def read_checkout_ids(url):
    with create_engine(url, poolclass=NullPool).connect() as connection:
        return sorted(connection.scalars(text("SELECT id FROM checkouts")))


def read_order_ids(ns):
    return sorted(row.order_id for row in ns.execute_sql("SELECT order_id FROM orders"))


def test_checkout_returns_the_current_status_and_is_idempotent(ns, tmp_path):
    service = WebService(ns, tmp_path, "checkout", "--timeout", "0.5")
    assert service.wait_for_listen_addresses() == ["127.0.0.1"]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("checkout.sqlite*")} == {0o600}
    ns.send([build_decision("F-SUBMIT", "taken")])

    def put_checkout(name, content):
        return service.send_request("PUT", f"/checkouts/{name}", json=content)

    def wait_for_response(name):
        return wait_until(
            lambda: (
                (response := put_checkout(name, build_checkout_request()))[0] != 202 and response
            )
        )

    assert put_checkout("c1", build_checkout_request()) == (
        202,
        {"order_id": "c1", "status": "not known yet"},
    )
    assert put_checkout("c1", build_checkout_request(lane="elsewhere"))[0] == 409
    status, error_body = put_checkout("c2", build_checkout_request(price=-1))
    assert (status, "unit_price" in error_body["detail"]) == (422, True)
    assert read_checkout_ids(prepare_database_url("sqlite", ns, tmp_path)) == ["c1"]

    with ns.run_worker_thread():
        expected_response = 200, {"order_id": "c1", "status": "placed", "total": 2500}
        assert wait_for_response("c1") == wait_for_response("c1") == expected_response
        assert wait_for_response("taken")[0] == 409
        assert read_order_ids(ns) == ["c1", "taken"]

        ns.send([build_decision("F-CANCEL-C", "c1", build_checkout_request()["lane"])], wait=True)
        options = {"confirm": lambda _: True, "settings": ns.settings}
        streams.archive(tmp_path / "archive", older_than=timedelta(microseconds=1), **options)
        assert wait_for_response("c1")[0] == 410


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["postgres", "sqlite"])
def test_each_row_has_one_order_and_each_order_one_row_despite_kills(ns, tmp_path, kind):
    url, rng = prepare_database_url(kind, ns, tmp_path), random.Random(1)
    # A short outcome timeout makes the service spend most of its time near the transaction.
    service = WebService(ns, tmp_path, "checkout", "--database", url, "--timeout", "0.01")
    indexes, acknowledged_ids, stop_event = itertools.count(), [], Event()

    def run_customer():
        """Never retries a failed request, so that a retry cannot hide a lost write."""
        while not stop_event.is_set():
            index = next(indexes)
            with suppress(HTTPError):
                content = build_checkout_request(lane=LANES[index % 2])
                assert service.send_request("PUT", f"/checkouts/c{index}", json=content)[0] in (
                    200,
                    202,
                )
                acknowledged_ids.append(f"c{index}")

    def run_load_until_killed():
        service.wait_for_listen_addresses()
        stop_event.clear()
        target_count = len(acknowledged_ids) + 30
        with ThreadPoolExecutor() as pool:
            customers = [pool.submit(run_customer) for _ in range(4)]
            try:
                wait_until(
                    lambda: (
                        len(acknowledged_ids) > target_count
                        or any(customer.done() for customer in customers)
                    )
                )
                time.sleep(rng.random() / 4)
                service.kill()
            finally:
                stop_event.set()
        for future in customers:
            future.result()

    for _ in range(8):
        run_load_until_killed()
        service.start()
    assert ns.run_command("outbox", "--outbox", url, "--send").returncode == 0
    ns.process()

    assert read_order_ids(ns) == read_checkout_ids(url)
    assert set(acknowledged_ids) <= set(read_order_ids(ns))
    ns.assert_consistent()
