"""The engine's outcomes, which are encoded and decoded only when a test reads them."""

from collections.abc import Sequence
from typing import overload

from ...projector.rules.model import Fact
from ...projector.storage.outcome_encoder import encode_outcome
from ...schemas.outcome import Outcome, decode_outcome

NAMESPACE = "test"


def convert_to_outcome(fact: Fact) -> Outcome:
    """Returns the outcome as a consumer reads it.

    The result does not depend on later decisions, because a processor also encodes a fact only
    after the rest of its batch is decided.
    """
    return decode_outcome(encode_outcome(fact)[1], NAMESPACE)


class OutcomeLog(Sequence[Outcome]):
    """A live, read-only view of the outcomes in sequence order."""

    def __init__(self, facts: list[Fact]) -> None:
        self._facts = facts

    def __len__(self) -> int:
        return len(self._facts)

    @overload
    def __getitem__(self, index: int) -> Outcome: ...
    @overload
    def __getitem__(self, index: slice) -> list[Outcome]: ...
    def __getitem__(self, index: int | slice) -> Outcome | list[Outcome]:
        if isinstance(index, slice):
            return list(map(convert_to_outcome, self._facts[index]))
        return convert_to_outcome(self._facts[index])

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | OutcomeLog) else NotImplemented

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return repr(list(self))
