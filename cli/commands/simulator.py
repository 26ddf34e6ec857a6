"""The `simulate` command and its progress display."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Option
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn

from ... import streams
from ...streams.settings import Settings
from ..options import Json
from ..render import format_count, print_json
lazy from ...streams.simulator.simulation import Simulation

UsePolicies = Annotated[bool, Option("--policies", help="Use the three running policies.")]


def simulate(
    settings: Settings,
    rate: Annotated[float, Option(metavar="N", help="Orders per second.")] = 50,
    duration: Annotated[float, Option(metavar="S", help="Seconds to submit orders for.")] = 10,
    seed: Annotated[int, Option(metavar="N", help="Seed of the order generator.")] = 1,
    lifecycle: Annotated[str, Option(metavar="NAME", help="An installed lifecycle.")] = "food",
    policies: UsePolicies = False,
    with_subscribers: Annotated[
        bool, Option("--with-subscribers", help="Run even if subscribers exist.")
    ] = False,
    json: Json = False,
) -> None:
    """Simulate customers, merchants and couriers in a new tenant."""
    with show_live_progress(rate * duration) as progress:
        result = streams.simulate(
            rate=rate,
            duration=duration,
            seed=seed,
            lifecycle=lifecycle,
            policies=policies,
            with_subscribers=with_subscribers,
            progress=progress,
            settings=settings,
        )
    if json:
        print_json([result])
    else:
        print_simulation(result)


@contextmanager
def show_live_progress(expected_orders: float) -> Iterator[Callable[[Simulation], None]]:
    """Yields a progress callback: a bar on a terminal, otherwise a line every 3 seconds."""
    console, last_interval = Console(stderr=True, highlight=False, soft_wrap=True), 0.0
    last_result: Simulation | None = None
    columns = BarColumn(24), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar:
        task = bar.add_task("")

        def show_progress(simulation: Simulation) -> None:
            nonlocal last_result, last_interval
            if last_result is None:
                console.print(f"tenant {simulation.tenant}")
            last_result = simulation
            finished_count = simulation.placed - simulation.open
            covered_count = simulation.transitions - len(simulation.missing)
            line = f"{simulation.seconds:.0f} s: {finished_count:,} orders finished, "
            line += f"{simulation.open:,} open, "
            line += f"{covered_count} of {simulation.transitions} transitions"
            total = max(expected_orders, simulation.placed)
            bar.update(task, description=line, completed=finished_count, total=total)
            if not console.is_terminal and simulation.seconds // 3 > last_interval:
                console.print(line)
            last_interval = simulation.seconds // 3

        try:
            yield show_progress
        except KeyboardInterrupt:
            if last_result:
                console.print(f"Interrupted. {last_result.cleanup_hint}")
            raise


def print_simulation(result: Simulation) -> None:
    covered_count = result.transitions - len(result.missing)
    coverage = f"{covered_count} of {result.transitions} transitions, in tenant {result.tenant}"
    print(f"{format_count(result.placed, 'order')} in {result.seconds:.1f} s covered {coverage}")
    for title, counts in (
        ("outcomes", result.outcomes),
        ("policy decisions", result.by_policies),
        ("rejected by guards", result.guard_rejections),
    ):
        if counts:
            summary = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
            print(f"{title}: {summary}")
    for edge, state in result.missing:
        print(f"not covered: edge {edge} from {state or 'the initial state'}")
