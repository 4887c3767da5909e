"""The cases that a study compares, and the file that keeps the results of their runs.

The file has one line of JSON for each run. A line belongs to a case if it has the same environment, algorithm and
settings, so results outlive the program and never mix with those of other settings.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypedDict

# The name of a study's file in its folder.
RUNS_FILE = "runs.jsonl"
# How each line of a study's file begins.
_LINE_START = b'{"env":'


class Result(TypedDict, total=False):
    """The outcome of a run. A run that crashed has only ``error``, and perhaps ``traceback``."""

    score: float
    steps: int
    seconds: float
    cpu_seconds: float
    curve: list[float | None]  # At evenly spaced steps. None before the first episode has ended.
    evaluations: list[tuple[int, float, float]]  # The step, the seconds of training so far, and the score.
    measures: dict[str, float]  # The mean of each of `info_keys` in the scored episodes.
    model: str  # The saved model's path, from the study's folder.
    code: dict[str, str]  # A fingerprint for each module that the run used.
    error: str
    traceback: str


@dataclass(frozen=True, eq=False)
class Case:
    """One thing to score on several seeds: a row of the report.

    :param variant: Only a label. Two spellings of the same settings share their runs.
    :param settings: Plain data that holds all that decides a run's result, beside ``env``, ``algo`` and the seed.
    :param train: Does one run, given its seed.
    """

    env: str
    algo: str
    variant: str
    seeds: Sequence[int]
    settings: Mapping[str, object]
    train: Callable[[int], Result]

    @cached_property
    def identity(self) -> str:
        """The text by which this case's runs are found in a study."""
        return _identity(self.env, self.algo, self.settings)

    def __str__(self) -> str:
        return f"{self.env} {self.algo} {self.variant}".strip()


# A case and a seed.
Run = tuple[Case, int]
# A case's identity and a seed.
_RunKey = tuple[str, int]


class Study:
    """Cases, with the results of their runs so far.

    :param path: The file of results, or None to keep them only in RAM. It is only ever appended to, so it also keeps
        the runs that these cases do not ask for.
    :param is_current: Whether a stored result may still be used. Other runs count as missing.
    """

    def __init__(self, path: Path | None, cases: Iterable[Case], is_current: Callable[[Result], bool] = lambda _: True):
        self.path = path
        self.cases = list(cases)
        self._results: dict[_RunKey, Result] = {}
        self._outdated: set[_RunKey] = set()
        if path is not None and path.exists():
            self._read(path, is_current)

    def _read(self, path: Path, is_current: Callable[[Result], bool]) -> None:
        lines = path.read_bytes().splitlines()
        # A kill may have cut even the first line short.
        if lines and not _LINE_START.startswith(lines[0][: len(_LINE_START)]):
            raise FileExistsError(f"{path} is not the file of a study. Give another folder.")
        for line in lines:
            with suppress(ValueError):  # A line that a kill cut short.
                record = json.loads(line)
                key = (_identity(record["env"], record["algo"], record["settings"]), record["seed"])
                if is_current(record):
                    self._results[key] = record
                else:
                    self._outdated.add(key)

    def results(self, case: Case) -> dict[int, Result]:
        """Give a case's results by seed, including those of crashes."""
        seeds = [seed for seed in case.seeds if (case.identity, seed) in self._results]
        return {seed: self._results[case.identity, seed] for seed in seeds}

    def finished(self, case: Case) -> dict[int, Result]:
        """Give a case's results by seed, without those of crashes."""
        return {seed: result for seed, result in self.results(case).items() if "error" not in result}

    def scores(self, case: Case) -> list[float]:
        """Give the score of each of a case's finished runs."""
        return [result["score"] for result in self.finished(case).values()]

    def missing(self) -> list[Run]:
        """List the runs that have not finished, seed by seed, so that a study cut short treats all cases alike."""
        runs: dict[_RunKey, Run] = {}
        for case in self.cases:
            for seed in set(case.seeds) - self.finished(case).keys():
                runs.setdefault((case.identity, seed), (case, seed))
        return sorted(runs.values(), key=lambda run: run[1])

    def outdated(self) -> list[Run]:
        """List the missing runs that have a stored result which is no longer current."""
        return [(case, seed) for case, seed in self.missing() if (case.identity, seed) in self._outdated]

    def add(self, case: Case, seed: int, result: Result) -> None:
        """Keep a run's result. If the study has a file, the result is on disk when this returns."""
        self._results[case.identity, seed] = result
        if self.path is None:
            return
        record = {"env": case.env, "algo": case.algo, "seed": seed, **result, "settings": case.settings}
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        with self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            last_byte = file.read()
            if last_byte not in (b"", b"\n"):  # End the line that a kill cut short.
                line = b"\n" + line
            file.write(line)
            file.flush()
            os.fsync(file.fileno())


def _identity(env: str, algo: str, settings: Mapping[str, object]) -> str:
    return json.dumps([env, algo, settings], sort_keys=True)
