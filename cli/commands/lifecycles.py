"""The `orderlane lifecycle` commands: `check`, `show` and `diagram`."""

import logging
from typing import Annotated

import msgspec
from typer import Argument, Option

from ... import streams
from ...schemas.errors import InputError
from ...schemas.lifecycle.catalog import LEDGER_ACTIONS
from ...schemas.lifecycle.diagram import render_state_diagram
from ...schemas.lifecycle.parser import parse_lifecycle, read_lifecycle_file
from ...schemas.lifecycle_check import check_lifecycle
from ...streams.settings import Settings
from ..options import Json
from ..render import format_count, format_plain_text, print_json

Source = Annotated[
    str, Argument(help="A TOML file, or a shipped lifecycle: delivery, food or pickup.")
]
InForce = Annotated[bool, Option("--in-force", help="Read the named lifecycle from the namespace.")]

_logger = logging.getLogger("orderlane")


def check(source: Source, json: Json = False) -> None:
    """Check that every order can terminate with no open hold and no occupied slot."""
    lifecycle = check_lifecycle(read_lifecycle_file(source))
    for action in sorted(LEDGER_ACTIONS.intersection(lifecycle.edges)):
        _logger.warning("edge %s would replace the built-in action of that name", action)
    states, edges, transitions = lifecycle.states, lifecycle.edges, lifecycle.get_transitions()
    counts = {"state": len(states), "edge": len(edges), "transition": len(transitions)}
    if json:
        fields = {f"{noun}s": count for noun, count in counts.items()}
        print_json([{"name": lifecycle.name} | fields])
    else:
        summary = ", ".join(format_count(count, noun) for noun, count in counts.items())
        print(f"{lifecycle.name} is valid: {summary}")


def show(
    settings: Settings, source: Source = "food", in_force: InForce = False, json: Json = False
) -> None:
    """Print a lifecycle's TOML source."""
    text = _read_source(settings, source, in_force)
    lifecycle = parse_lifecycle(text)
    if json:
        document = msgspec.to_builtins(lifecycle)
        # Sets become lists, in an order that differs between runs. `effects` stays a tuple.
        for table in document, *document["edges"].values():
            for value in table.values():
                if isinstance(value, list):
                    value.sort()
        print_json([document])
    else:
        print(*(format_plain_text(line.expandtabs()) for line in text.splitlines()), sep="\n")


def diagram(settings: Settings, source: Source = "food", in_force: InForce = False) -> None:
    """Print a lifecycle as a Mermaid diagram."""
    text = render_state_diagram(parse_lifecycle(_read_source(settings, source, in_force)))
    print(*map(format_plain_text, text.splitlines()), sep="\n")


def _read_source(settings: Settings, source: str, in_force: bool) -> str:
    if not in_force:
        return read_lifecycle_file(source)
    files = streams.lifecycles(settings=settings)
    if source not in files:
        raise InputError(f"lifecycle {source!r} is not installed; installed: {', '.join(files)}")
    return files[source]
