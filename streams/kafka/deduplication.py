"""Filters republished outcomes. Only the first outcome with each sequence is valid.

A processor that crashes after publishing a batch of outcomes publishes that batch again.
"""

from collections.abc import Iterable, Iterator
from itertools import repeat
from operator import methodcaller

from ...schemas.outcome import Outcome, OutcomeHead, OutcomePrefix, decode_outcome
from .reader import Message


def filter_first_appearances[Decoded: Outcome | OutcomePrefix | OutcomeHead, Source](
    records: Iterable[tuple[Decoded, Source]], last_sequence: int
) -> Iterator[tuple[Decoded, Source, int]]:
    """Yields each outcome whose sequence exceeds `last_sequence` and that of every earlier record.

    `records` are one partition's `(outcome, source)` pairs in log order, and are read lazily.
    `source` is passed through. The third item is the count of sequences missing before `outcome`.
    """
    for outcome, source in records:
        if (sequence := outcome.sequence) > last_sequence:
            yield outcome, source, sequence - last_sequence - 1
            last_sequence = sequence


def decode_messages(messages: list[Message], namespace: str) -> Iterator[tuple[Outcome, Message]]:
    """Pairs each message with its outcome, which is decoded only when the pair is read."""
    values = map(methodcaller("value"), messages)
    return zip(map(decode_outcome, values, repeat(namespace)), messages, strict=True)
