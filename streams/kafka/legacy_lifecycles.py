"""Generates the lifecycle files that producers of release 0.1 read from the lifecycles topic.

That release ignores a record with a file that it cannot parse. Its producers use a file only to
validate a decision's action, lifecycle and fields.
"""

from ...schemas.lifecycle.effects import EFFECTS
from ...schemas.lifecycle.model import Edge
from ...schemas.lifecycle.parser import parse_lifecycle
from ...schemas.lifecycle.release_syntax import uses_new_syntax

_EFFECTS_WITH_FIELDS = [name for name, effect in EFFECTS.items() if effect.field]


def to_legacy_file(file: str) -> str:
    """Returns `file` if release 0.1 can parse it, and otherwise a stub with the same actions."""
    if not uses_new_syntax(file):
        return file
    lifecycle = parse_lifecycle(file)
    lines = [
        "# Only the actions of this lifecycle. Upgrade Orderlane to read the whole file.",
        f'name="{lifecycle.name}"',
        "[states.s]",
        "[edges]",
        *(f"{name}={_format_edge(edge)}" for name, edge in lifecycle.edges.items()),
    ]
    return "\n".join(lines) + "\n"


def _format_edge(edge: Edge) -> str:
    keys = ['to="s"']
    if edge.sources:
        keys.append('from=["s"]')
    if names := [f'"{name}"' for name in _EFFECTS_WITH_FIELDS if name in edge.effects]:
        keys.append(f"effects=[{','.join(names)}]")
    return f"{{{','.join(keys)}}}"
