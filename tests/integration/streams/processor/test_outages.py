"""Kafka or PostgreSQL becomes unavailable while a processor is running."""

import signal
from concurrent.futures import Future

import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from orderlane.streams import Settings
from tests.support.baseline import assert_matches_fault_free_run, normalize_outcomes
from tests.support.decisions import build_decision
from tests.support.deployment import Deployment, wait_until
from tests.support.fault_injection import try_read_statuses
from tests.support.processors import Processor, read_lease_owner_pids
from tests.support.traffic import generate_mixed_traffic, take_decisions


@pytest.mark.parametrize(
    ("name", "point"),
    [("postgres", "before_commit"), ("kafka", "after_commit")],
)
@pytest.mark.slow
@pytest.mark.single_server
def test_a_worker_retries_during_an_outage_until_sigterm(ns, servers, name, point):
    """Both processors share one test because restarting a broker is slow."""
    server, decisions = getattr(servers, name), take_decisions(generate_mixed_traffic(), 1500)
    with Deployment(servers) as other:
        other.init()
        other.send(decisions)
        ns.send(decisions[:1000])
        retrying_processor = Processor(ns, interrupt=(point, "SIGSTOP"))
        exiting_processor = Processor(other, interrupt=(point, "SIGSTOP"))
        for processor in retrying_processor, exiting_processor:
            processor.wait_for_interruption()
        try:
            server.kill()
            for processor in retrying_processor, exiting_processor:
                processor.child.send_signal(signal.SIGCONT)
            assert exiting_processor.terminate() == int(
                "shutdown timed out" in exiting_processor.log
            )
            retrying_processor.wait_for_log("retrying")
        finally:
            server.start()

        wait_until(lambda: try_read_statuses(ns) and try_read_statuses(other))
        ns.send(decisions[1000:])
        ns.wait_until_idle()
        other.process()

        assert retrying_processor.terminate() == 0
        assert_matches_fault_free_run(ns, decisions)
        other.assert_consistent()
        assert normalize_outcomes(other.read_outcomes()) == normalize_outcomes(ns.read_outcomes())


def test_sigterm_in_a_batch_releases_the_partitions_immediately(ns):
    ns.send(decisions := take_decisions(generate_mixed_traffic(), 1000))

    processor = Processor(ns, lease_seconds=3600, interrupt=("before_commit", "SIGTERM"))

    assert processor.wait_for_exit() == 0
    assert read_lease_owner_pids(ns) == [None, None]
    ns.process()
    assert_matches_fault_free_run(ns, decisions)


def test_a_command_retries_during_a_leader_election(ns, monkeypatch):
    codes = [KafkaError.UNKNOWN_LEADER_EPOCH, KafkaError.NOT_LEADER_FOR_PARTITION]
    list_offsets = AdminClient.list_offsets

    def list_offsets_with_errors(admin, request, **options):
        if not codes:
            return list_offsets(admin, request, **options)
        failed_future = Future()
        failed_future.set_exception(KafkaException(KafkaError(codes.pop())))
        return dict.fromkeys(request, failed_future)

    monkeypatch.setattr(AdminClient, "list_offsets", list_offsets_with_errors)

    assert ns.send([build_decision("F-SUBMIT")]).count == 1
    assert codes == []


@pytest.mark.slow
@pytest.mark.single_server
def test_a_worker_configured_by_home_directory_recovers_from_an_outage(ns, servers, caplog):
    settings = Settings(home=servers.home, namespace=ns.name)
    with ns.run_worker_thread(settings=settings):
        wait_until(lambda: None not in read_lease_owner_pids(ns))
        try:
            servers.postgres.kill()
            # Without kafka.json, a newly created client cannot look up the broker address.
            state_file = servers.home / "kafka.json"
            renamed_file = state_file.rename(state_file.with_suffix(".hidden"))
            wait_until(lambda: caplog.text.count("retrying") >= 2)
        finally:
            renamed_file.rename(state_file)
            servers.postgres.start()

        assert ns.send([build_decision("F-SUBMIT")], wait=True).outcomes[0].status == "applied"


@pytest.mark.slow
def test_a_client_finds_the_new_leader_after_a_broker_restart(ns, servers):
    topic = ns.settings.decisions_topic
    offsets_before = ns.cluster.get_end_offsets(topic, [0, 1])

    servers.kafka.stop()
    servers.kafka.start()
    wait_until(lambda: try_read_statuses(ns))

    assert ns.cluster.get_end_offsets(topic, [0, 1]) == offsets_before
