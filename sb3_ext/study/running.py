"""Finishing a study, with its progress and its reports."""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from sb3_ext.saving.archive import atomic_writer
from sb3_ext.study import plot, tables, workers
from sb3_ext.study.cases import Run, Study

RUNS, RESULTS, SUMMARY, CURVES = "runs.jsonl", "results.csv", "summary.md", "curves.png"


def train(study: Study, runs: list[Run], jobs: int, ray: str | None = None) -> Iterator[str]:
    """A line of progress for each run, once it is on disk."""
    with closing(workers.on_this_machine(runs, jobs) if ray is None else workers.on_ray(runs, ray)) as outcomes:
        for count, (case, seed, result) in enumerate(outcomes, 1):
            study.add(case, seed, result)
            print(result.get("traceback", ""), end="", file=sys.stderr)
            outcome = f"crashed. {result['error']}" if "error" in result else tables.number(result["score"])
            yield f"[{count}/{len(runs)}] {case}, seed {seed}: {outcome}"


def complete(study: Study, jobs: int, ray: str | None) -> None:
    """Train what is missing, or with no jobs nothing, and write the reports beside the study's file."""
    folder = study.path.parent
    for name, sign in {RESULTS: ",".join(tables.COLUMNS), SUMMARY: tables.HEADER, CURVES: "Matplotlib"}.items():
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
