"""Runs blocking jobs concurrently."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait


def run_jobs_concurrently[T](*jobs: Callable[[], T]) -> list[T]:
    """Returns the results of `jobs` in order. All jobs finish before the first error is raised."""
    futures = [Future[T]() for _ in jobs]
    for job, future in zip(jobs, futures, strict=True):
        # Use a daemon thread: an executor thread would delay exit on Ctrl-C until `job` finished.
        threading.Thread(target=_run_job, args=(job, future), daemon=True).start()
    wait(futures)
    return [future.result() for future in futures]


def _run_job[T](job: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)
