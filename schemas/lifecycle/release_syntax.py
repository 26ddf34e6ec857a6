"""Detects the lifecycle syntax that a processor of release 0.1 cannot parse."""

from typing import Any

from .parser import read_toml

_TOP_LEVEL_KEYS = frozenset(("name", "states", "edges", "deadline"))
_STATE_KEYS = frozenset(("terminal", "allocate", "cleanup", "timeout"))
_EDGE_KEYS = frozenset(("to", "from", "effects", "overtakes"))


def uses_new_syntax(text: str) -> bool:
    """Returns whether release 0.1 cannot parse `text`, a file that `parse_lifecycle` accepts.

    The document is inspected, because a `Lifecycle` omits the keys that have their default value.
    """
    document: dict[str, Any] = read_toml(text)
    states, edges = document["states"].values(), document["edges"].values()
    return not (
        _TOP_LEVEL_KEYS.issuperset(document)
        and all(_STATE_KEYS.issuperset(state) for state in states)
        and all(_EDGE_KEYS.issuperset(edge) and "to" in edge for edge in edges)
    )
