"""What is compared, and the file that remembers the runs."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypedDict

_START = b'{"env":'


class Result(TypedDict, total=False):
    """Of a run. One that crashed has only the last two."""

    score: float
    steps: int
    seconds: float
    cpu_seconds: float
    curve: list[float | None]
    code: dict[str, str]
    error: str
    traceback: str


@dataclass(frozen=True, eq=False)
class Case:
    """A row of the summary. ``settings`` is plain data that holds whatever else decides the result of a seed."""

    env: str
    algo: str
    variant: str
    seeds: Sequence[int]
    settings: Mapping[str, object]
    train: Callable[[int], Result]

    @cached_property
    def identity(self) -> str:
        """The variant is only a label: two spellings of the same settings share their runs."""
        return _identity(vars(self))

    def __str__(self) -> str:
        return f"{self.env} {self.algo} {self.variant}".strip()


Run = tuple[Case, int]


class Study:
    """The file is only ever appended to, so it also keeps the runs that these cases do not ask for.

    :param path: None keeps the runs only in memory.
    :param still_holds: Whether a stored run may be used.
    """

    def __init__(
        self, path: Path | None, cases: Iterable[Case], still_holds: Callable[[Result], bool] = lambda _: True
    ):
        self.path, self.cases = path, list(cases)
        self._results: dict[tuple[str, int], Result] = {}
        self._outdated: set[tuple[str, int]] = set()
        lines = path.read_bytes().splitlines() if path and path.exists() else []
        if lines and not _START.startswith(lines[0][: len(_START)]):
            raise FileExistsError(f"{path} is not the file of a study. Give another folder.")
        for line in lines:
            with suppress(ValueError):  # A line that a kill cut short.
                record = json.loads(line)
                if still_holds(record):
                    self._results[_identity(record), record["seed"]] = record
                else:
                    self._outdated.add((_identity(record), record["seed"]))

    def results(self, case: Case) -> dict[int, Result]:
        """By seed, crashes included."""
        return {seed: self._results[key] for seed in case.seeds if (key := (case.identity, seed)) in self._results}

    def finished(self, case: Case) -> dict[int, Result]:
        return {seed: result for seed, result in self.results(case).items() if "error" not in result}

    def scores(self, case: Case) -> list[float]:
        return [result["score"] for result in self.finished(case).values()]

    def missing(self) -> list[Run]:
        """Seed by seed, so that a study cut short has as many runs of each case."""
        runs: dict[tuple[str, int], Run] = {}
        for case in self.cases:
            for seed in set(case.seeds) - self.finished(case).keys():
                runs.setdefault((case.identity, seed), (case, seed))
        return sorted(runs.values(), key=lambda run: run[1])

    def outdated(self) -> list[Run]:
        """The missing runs that were trained before, and no longer hold."""
        return [(case, seed) for case, seed in self.missing() if (case.identity, seed) in self._outdated]

    def add(self, case: Case, seed: int, result: Result) -> None:
        self._results[case.identity, seed] = result
        if self.path is None:
            return
        record = {"env": case.env, "algo": case.algo, "seed": seed, **result, "settings": case.settings}
        with self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            end_of_torn_line = b"" if file.read() in (b"", b"\n") else b"\n"
            file.write(end_of_torn_line + json.dumps(record, separators=(",", ":")).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())


def _identity(record: Mapping[str, object]) -> str:
    return json.dumps([record["env"], record["algo"], record["settings"]], sort_keys=True)
