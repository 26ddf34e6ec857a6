"""A group whose committed offsets Kafka has lost neither skips nor repeats outcomes."""

import pytest

from orderlane.schemas.errors import InputError, OrderlaneError
from orderlane.streams.consumer import subscription
from orderlane.streams.consumer.positions import GroupPosition, PositionBackup
from tests.support.fault_injection import publish_outcome_values, recreate_topic
from tests.support.subscribers import (
    Subscriber,
    build_submit_decisions,
    consume_all_outcomes,
    delete_subscriber_group,
)

pytestmark = pytest.mark.single_server


def test_an_expired_group_resumes_from_its_backup_and_ignores_start(ns):
    assert ns.send_and_process(build_submit_decisions(2)) == consume_all_outcomes(ns)

    for start in "latest", "earliest":
        unhandled_outcomes = ns.send_and_process(build_submit_decisions(1, str(start)))
        delete_subscriber_group(ns)
        assert consume_all_outcomes(ns, start=start) == unhandled_outcomes


@pytest.mark.slow
def test_a_member_that_rejoins_an_expired_group_resumes_from_the_backup(ns, monkeypatch):
    assert ns.send_and_process(build_submit_decisions(2)) == consume_all_outcomes(ns)
    unhandled_outcomes = ns.send_and_process(build_submit_decisions(1, "new"))
    monkeypatch.setattr(subscription, "read_committed_positions", lambda *_: {})

    assert consume_all_outcomes(ns) == unhandled_outcomes


@pytest.mark.slow
def test_an_incomplete_initial_backup_is_ignored(ns):
    ns.send_and_process(build_submit_decisions(2))
    assert PositionBackup(ns.cluster, "g").write_positions({1: GroupPosition(0)}, 60)

    assert consume_all_outcomes(ns, start="latest") == []


@pytest.mark.slow
def test_recreating_the_topic_invalidates_group_positions(ns, monkeypatch):
    def recreate_outcomes_topic(_):
        if not subscriber.calls:
            recreate_topic(ns, ns.settings.outcomes_topic)
            for partition in ns.partitions:
                publish_outcome_values(ns, partition, values * 3)

    monkeypatch.setattr(subscription, "TOPIC_CHECK_SECONDS", 0)
    ns.send_and_process(build_submit_decisions(2))
    values, subscriber = ns.read_outcome_values(0), Subscriber(ns, recreate_outcomes_topic)

    # The error depends on whether a fetch saw the new topic while it was still empty.
    with pytest.raises(OrderlaneError, match=r"recreated|deleted before"), subscriber:
        subscriber.completion.result(60)
    with pytest.raises(InputError, match="no stored position"):
        consume_all_outcomes(ns, start=None)
