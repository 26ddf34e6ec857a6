"""Measures the depth and text length of parsed documents of nested lists and dicts."""

from collections.abc import Iterator
from itertools import islice

MAX_DEPTH = 32


def is_too_deep(tree: object) -> bool:
    """Returns whether `tree` is nested deeper than `MAX_DEPTH`.

    A parser's own limit depends on the call stack depth, so that limit must not affect outcomes.
    """
    level = next(islice(_iterate_levels(tree), MAX_DEPTH, None), [])
    return any(isinstance(node, dict | list) for node in level)


def measure_text_length(tree: object) -> int:
    return sum(len(node) for level in _iterate_levels(tree) for node in level if type(node) is str)


def _iterate_levels(tree: object) -> Iterator[list[object]]:
    level = [tree]
    while level:
        yield level
        parents, level = level, []
        for node in parents:
            if isinstance(node, dict):
                level += node
                level += node.values()
            elif isinstance(node, list):
                level += node
