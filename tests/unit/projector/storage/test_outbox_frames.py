"""Outbox rows hold Zstandard frames, which must stay readable across releases."""

from types import SimpleNamespace

import pytest

from orderlane.projector.rules.errors import Halt
from orderlane.projector.storage.outbox import read_outcome_batches

# The `zstandard` package wrote this frame, with the options of release 0.1.
FRAME = bytes.fromhex(
    "28b52ffd2499dd0000a09292a46c616e65c48c6f7574636f6d6592c0c400010004a2ca12048ff63d"
)


def read_batches(records):
    return read_outcome_batches(SimpleNamespace(execute=lambda _: [(0, 2, 2, records)]), 0)


def test_a_frame_of_release_0_1_is_decoded():
    [batch] = read_batches(FRAME)

    assert batch.outcomes == [("lane", b"outcome" * 20), (None, b"")]
    assert batch.uncompressed_bytes == 153


@pytest.mark.parametrize("records", [b"", FRAME[:-1], FRAME.replace(b"lane", b"lame")])
def test_a_corrupt_frame_halts_its_partition(records):
    with pytest.raises(Halt, match="ends at outcome 2 is corrupt"):
        read_batches(records)
