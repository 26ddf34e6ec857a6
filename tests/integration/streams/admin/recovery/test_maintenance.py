"""A maintenance record has the same effect when it is decided, reread or restored."""

import pytest

from orderlane import streams
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.errors import OrderlaneError
from orderlane.schemas.messages.control import DISMISS, DeadLetterKey, Maintenance
from orderlane.streams.admin.maintenance import send_maintenance


def build_dismissal(*offsets, action=DISMISS):
    return Maintenance(action, tuple(DeadLetterKey(0, offset) for offset in offsets))


def read_dismissal_times(ns):
    return dict(ns.execute_sql("SELECT kafka_offset, dismissed_at FROM dead_letters"))


def test_dismissal_applies_once_to_earlier_dead_letters_and_is_audited(ns):
    # Offset 0 is the configuration. Offset 4 follows the record that names it, in the same batch.
    ns.produce(1, [b"a", b"b", encode_control(build_dismissal(1, 4, 99)), b"c"])
    with ns.run_worker_thread():
        [outcome] = send_maintenance(ns.settings, [(1, build_dismissal(1, 2))], None)
        with pytest.raises(OrderlaneError, match=r"invalid_maintenance.*'DROP', expected"):
            send_maintenance(ns.settings, [(1, build_dismissal(4, action="DROP"))], None)

    assert (outcome.status, outcome.action, outcome.offset) == ("control", DISMISS, 5)
    times = {row.offset: row.at for row in ns.read_outcomes(control=True) if row.partition == 1}
    expected_times = {1: times[3], 2: times[5], 4: None, 6: None}
    assert times[3] < times[5] and read_dismissal_times(ns) == expected_times
    assert [status.dead_letters for status in ns.get_status()] == [0, 2]
    ns.assert_consistent()

    ns.execute_sql("UPDATE dead_letter_rows SET dismissed_at = NULL WHERE kafka_offset = 1")
    ns.execute_sql("UPDATE dead_letter_rows SET dismissed_at = 7 WHERE kafka_offset = 4")
    assert sorted(row.offset for row in streams.replay(settings=ns.settings).findings) == [1, 4]
    result = streams.rebuild(repair=True, settings=ns.settings)
    assert [row.columns for row in result.repaired] == [["dismissed_at"]] * 2 and result.passed
    assert read_dismissal_times(ns) == expected_times

    ns.execute_sql("UPDATE partitions SET next_offset = 1 WHERE kafka_partition = 1")
    ns.process()
    assert read_dismissal_times(ns) == expected_times
