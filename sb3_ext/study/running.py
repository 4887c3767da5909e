"""Finishing a study, with its progress and its reports."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from sb3_ext.saving.archive import atomic_writer
from sb3_ext.study import tables, workers
from sb3_ext.study.cases import Run, Study

RUNS, RESULTS, SUMMARY, CURVES = "runs.jsonl", "results.csv", "summary.md", "curves.png"
MODULES = ("loky", "pandas", "scipy", "matplotlib")  # They are imported where they are used, which spares the workers.


def train(study: Study, runs: list[Run], jobs: int, ray: str | None = None) -> Iterator[str]:
    """A line of progress for each run, once it is on disk."""
    return _progress(
        study, workers.on_this_machine(runs, jobs) if ray is None else workers.on_ray(runs, ray), len(runs)
    )


def show(study: Study, runs: Iterable[Run], n_runs: int, jobs: int | None) -> None:
    """Train, and print the progress. Without ``jobs``, in this process."""
    print(f"Runs to train: {n_runs}", flush=True)
    with closing(workers.on_this_machine(runs, jobs) if jobs else workers.in_this_process(runs)) as outcomes:
        for progress in _progress(study, outcomes, n_runs):
            print(progress, flush=True)


def _progress(study: Study, outcomes: workers.Outcomes, n_runs: int) -> Iterator[str]:
    shown = set()
    with closing(outcomes):
        for count, (case, seed, result) in enumerate(outcomes, 1):
            study.add(case, seed, result)
            if (text := result.get("traceback", "")) not in shown:
                print(text, end="", file=sys.stderr)
                shown.add(text)
            outcome = f"crashed. {result['error']}" if "error" in result else tables.number(result["score"])
            yield f"[{count}/{n_runs}] {case}, seed {seed}: {outcome}"


def check_some_finished(study: Study) -> None:
    if not any(map(study.finished, study.cases)):
        first, *_ = study.results(study.cases[0]).values()
        raise RuntimeError(f"Every run failed. The first, of {study.cases[0].algo!r}, with {first['error']}")


def complete(study: Study, jobs: int, ray: str | None) -> None:
    """Train what is missing, or with no jobs nothing, and write the reports beside the study's file."""
    from sb3_ext.study import plot

    assert study.path is not None
    folder = study.path.parent
    signs = {RESULTS: ",".join(tables.COLUMNS), SUMMARY: tables.CHANCE_COLUMN, CURVES: "Matplotlib"}
    for name, sign in signs.items():
        if (path := folder / name).exists() and not (study.path.exists() and sign.encode() in path.read_bytes()):
            raise FileExistsError(f"{path} is not from a study, and would be replaced. Give another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    study.path.touch()
    for name in (SUMMARY, CURVES):  # After a kill, they would describe other runs than the table does.
        (folder / name).unlink(missing_ok=True)
    runs = study.missing()
    if outdated := study.outdated():
        print(f"Runs left out, since the code that they used has changed: {len(outdated)}")
    print(f"Runs to train: {len(runs)}", flush=True)
    try:
        _write(folder / RESULTS, tables.results(study))
        for progress in train(study, runs, jobs, ray) if jobs and runs else ():
            _write(folder / RESULTS, tables.results(study))
            print(progress, flush=True)
    finally:
        _write(folder / RESULTS, tables.results(study))
        _write(folder / SUMMARY, summary := tables.summary(study))
        with atomic_writer(folder / CURVES, ".png") as file:
            plot.curves(study).savefig(file, format="png")
    print(f"\n{summary}\nSaved {RESULTS}, {SUMMARY} and {CURVES} in {folder}")


def _write(path: Path, text: str) -> None:
    with atomic_writer(path, path.suffix) as file:
        file.write(text.encode(errors="backslashreplace"))
