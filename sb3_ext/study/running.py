"""Train the runs of a study, add each result to it as soon as it comes, and report the progress."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing

from sb3_ext.study import tables, workers
from sb3_ext.study.cases import Run, Study

# What a study needs installed. Each is imported only where it is used, so that the workers start faster.
REQUIRED_MODULES = ("loky", "pandas", "scipy", "matplotlib")


def train(study: Study, runs: list[Run], jobs: int, ray_address: str | None = None) -> Iterator[str]:
    """Train runs in other processes, and yield a line of progress for each, once the study has its result.

    :param jobs: Runs at a time on this machine.
    :param ray_address: A Ray cluster to use in place of this machine.
    """
    if ray_address is None:
        return _add_outcomes(study, workers.on_this_machine(runs, jobs), len(runs))
    return _add_outcomes(study, workers.on_ray(runs, ray_address), len(runs))


def train_and_print(study: Study, runs: Iterable[Run], n_runs: int, jobs: int | None) -> None:
    """Train runs, and print the progress.

    :param runs: May be a generator that chooses each run by the results so far.
    :param jobs: Runs at a time, each in another process. None trains them in this process.
    """
    print(f"Runs to train: {n_runs}", flush=True)
    outcomes = workers.on_this_machine(runs, jobs) if jobs else workers.in_this_process(runs)
    with closing(outcomes):
        for progress in _add_outcomes(study, outcomes, n_runs):
            print(progress, flush=True)


def _add_outcomes(study: Study, outcomes: workers.Outcomes, n_runs: int) -> Iterator[str]:
    """Add each outcome to the study, and yield its line of progress. Each distinct traceback is printed once."""
    printed_tracebacks = set()
    with closing(outcomes):
        for count, (case, seed, result) in enumerate(outcomes, 1):
            study.add(case, seed, result)
            traceback = result.get("traceback", "")
            if traceback not in printed_tracebacks:
                print(traceback, end="", file=sys.stderr)
                printed_tracebacks.add(traceback)
            outcome = f"crashed. {result['error']}" if "error" in result else tables.number(result["score"])
            yield f"[{count}/{n_runs}] {case}, seed {seed}: {outcome}"


def check_some_finished(study: Study) -> None:
    """Raise ``RuntimeError``, with the first run's error, if every run of a study has crashed."""
    if any(study.finished(case) for case in study.cases):
        return
    first_case = study.cases[0]
    first_result, *_ = study.results(first_case).values()
    raise RuntimeError(f"Every run failed. The first, of {first_case.algo!r}, with {first_result['error']}")
