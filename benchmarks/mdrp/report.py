"""Runs each dispatch method on the half-size instances of a day, and checks the solutions."""

import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from examples.dispatch_cost import MINUTE

from .files import read_instance, write_solution
from .simulation import METHODS, Method, Simulation

_CHECKER_PATH = Path("MDRP_code", "compute_performance_summary.py")


@dataclass(frozen=True)
class Result:
    click_to_door_minutes: float
    """The mean over the delivered orders."""
    undelivered_count: int
    order_count: int


def generate_report(
    directory: Path, days: Sequence[int], output_directory: Path, checker_python: str | None
) -> Iterator[str]:
    """Yields a line for each instance and method, and for each day and method.

    `directory` is a copy of mdrplib. If `checker_python` is set, that interpreter runs the
    checker in `directory` on every solution.
    """
    if not checker_python:
        yield "solutions are not checked; pass --mdrp-python, an interpreter that has pandas"
    for day in days:
        pattern = f"public_instances/{day}[or]50*"
        if not (paths := sorted(directory.glob(pattern))):
            raise SystemExit(f"--mdrp: {directory} contains no {pattern}")
        for name, method in METHODS.items():
            results = []
            for path in paths:
                solution_directory = output_directory / name.replace(" ", "-") / path.name
                results.append(solve_instance(path, method, solution_directory))
                if checker_python:
                    _check_solution(checker_python, directory, path, solution_directory)
                yield _format_results(f"  {path.name}, {name}", results[-1:])
            yield _format_results(f"day {day}, {len(paths)} instances, {name}", results)


def solve_instance(directory: Path, method: Method, solution_directory: Path) -> Result:
    instance = read_instance(directory)
    solution = Simulation(instance, method).run()
    write_solution(solution_directory, instance, solution)
    durations = [
        (dropoff_at - instance.orders[order_id].placed_at) / MINUTE
        for trips in solution.trips.values()
        for trip in trips
        for order_id, dropoff_at in trip.dropoffs.items()
    ]
    return Result(mean(durations), len(instance.orders) - len(durations), len(instance.orders))


def _check_solution(
    python: str, directory: Path, instance_directory: Path, solution_directory: Path
) -> None:
    arguments = [
        f"instance_dir={instance_directory}",
        *(f"{name}={solution_directory}" for name in ("input_dir", "output_dir")),
    ]
    command = [python, directory / _CHECKER_PATH, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        raise SystemExit(f"the checker failed on {solution_directory}:\n{run.stderr}")
    findings = (solution_directory / "feasibility_check.txt").read_text()
    if findings.split()[-1] != "FEASIBLE":
        raise SystemExit(f"the checker rejected {solution_directory}:\n{findings}")


def _format_results(label: str, results: list[Result]) -> str:
    minutes = mean(result.click_to_door_minutes for result in results)
    undelivered_count = sum(result.undelivered_count for result in results)
    order_count = sum(result.order_count for result in results)
    return (
        f"{label}: click-to-door {minutes:.2f} min; {undelivered_count:,} of {order_count:,} "
        f"undelivered ({undelivered_count / order_count:.2%})"
    )
