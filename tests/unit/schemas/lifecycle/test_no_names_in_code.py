"""The engine hard-codes no state or edge names: they come from the lifecycle file."""

import ast
import re

from tests.support.lifecycles import DELIVERY, FOOD, PICKUP, LifecycleGraph
from tests.support.manual import ROOT

PACKAGE_DIRECTORIES = "schemas", "projector", "streams", "compose", "cli"
ALLOWED_FILES = {"schemas/messages/builders.py"}
# These state names are also payment statuses or delivery stages.
AMBIGUOUS_NAMES = {"settled", "picked_up", "in_delivery", "completed"}
NAMES = {
    name
    for text in (FOOD, PICKUP)
    for name in (*LifecycleGraph(text).states, *LifecycleGraph(text).edges)
} - AMBIGUOUS_NAMES
# The states of `delivery` are ordinary words, such as "paid", so only its edges are searched for.
NAMES |= set(LifecycleGraph(DELIVERY).edges)


def find_lifecycle_names(source, suffix):
    """Returns names used as whole strings or SQL literals, and edge names inside any string."""
    strings = [source]
    if suffix == ".py":
        nodes = list(ast.walk(ast.parse(source)))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        strings = [
            str(node.value)
            for node in nodes
            if isinstance(node, ast.Constant) and node not in docstrings
        ]
    words = re.findall(r"(?<=')\w+(?=')|\b[A-Z]-[A-Z-]+", "\n".join(strings))
    return NAMES.intersection([*strings, *words])


def test_only_the_typed_decisions_name_a_shipped_edge_or_state():
    names_by_path = {
        path.relative_to(ROOT).as_posix(): names
        for directory in PACKAGE_DIRECTORIES
        for pattern in ("*.py", "*.sql")
        for path in (ROOT / directory).rglob(pattern)
        if (names := find_lifecycle_names(path.read_text(encoding="utf-8"), path.suffix))
    }

    assert "F-SUBMIT" in names_by_path["schemas/messages/builders.py"]
    assert {path: names for path, names in names_by_path.items() if path not in ALLOWED_FILES} == {
        "schemas/lifecycle/checks/declarations.py": {"ready"}  # The TOML key, not the state.
    }
