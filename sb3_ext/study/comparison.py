"""``compare``, and its result."""

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import cloudpickle
import numpy as np

from sb3_ext._checks import checked, integer
from sb3_ext._extras import require
from sb3_ext.study import running, statistics, tables
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.own_cases import EPISODES, MakeEnv, MakeModel, Task

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FEWEST_SEEDS = 4


def compare(
    candidates: Mapping[str, MakeModel],
    make_env: MakeEnv | str,
    steps: int,
    *,
    seeds: int = 5,
    jobs: int | None = None,
    rules: Mapping[str, object] | None = None,
) -> "Comparison":
    """Train each candidate on several seeds, and say which differences those can show.

    A run's score is its mean return over 20 deterministic episodes. They are the same for all that runs with one seed.
    A run that fails stops no other, and Ctrl-C returns those that have finished.

    :param candidates: By name, functions ``f(env, seed=...)`` that return an untrained model, of this package or of
        SB3. One may wrap ``env``: its score is still in the rewards of ``env``.
    :param make_env: A function or class that makes a new environment, or an id.
    :param steps: The steps of each run.
    :param seeds: How many runs each candidate gets.
    :param jobs: Runs at a time, each in a process with one thread; by default one for each core. 1 runs them in this
        process, where a debugger reaches them and nothing is pickled.
    :param rules: By name, baselines that need no training: anything that ``evaluate`` takes.
    """
    require("study", "compare", *running.MODULES)
    rules = {} if rules is None else rules
    for argument, given in {"candidates": candidates, "rules": rules}.items():
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise ValueError(f"`{argument}` must be a dict whose keys are names, not {given!r:.200}")
    for name, make_model in candidates.items():
        if not callable(make_model):
            raise ValueError(f"The candidate {name!r} must be a function `f(env, seed=...)` that makes a new model")
        if name in rules:
            raise ValueError(f"{name!r} is the name of a candidate and of a rule")
    if not candidates and not rules:
        raise ValueError("`candidates` is empty")
    numbers, jobs = range(checked("seeds", seeds, integer(1, 100_000))), checked_jobs(jobs)
    task = Task.checked(make_env, steps)
    cases = [task.of_rule(name, rule, numbers) for name, rule in rules.items()]
    cases += [task.of_model(name, make_model, numbers) for name, make_model in candidates.items()]
    check_sendable(cases, jobs)
    study = Study(None, cases)
    runs = study.missing()
    try:
        running.show(study, runs, len(runs), jobs)
    except KeyboardInterrupt:
        print("Interrupted. The result has the runs that had finished.", file=sys.stderr)
    else:
        running.check_some_finished(study)
    return Comparison(study)


def checked_jobs(jobs: int | None) -> int | None:
    """The number of processes, or None for no other than this one."""
    from loky import cpu_count

    if jobs is None:
        return cpu_count()
    return None if (jobs := checked("jobs", jobs, integer(1))) == 1 else jobs


def check_sendable(cases: list[Case], jobs: int | None) -> None:
    for case in cases if jobs else ():
        try:
            cloudpickle.dumps(case)
        except Exception as error:
            raise ValueError(
                f"{case.algo!r} or `make_env` cannot be sent to another process: {error}. Create what it needs inside "
                "it, or pass `jobs=1`."
            ) from error


class Comparison:
    """What ``compare`` returns. It prints as a table with a verdict.

    The verdict sets the best mean against each other, by a t-interval of their differences seed by seed. Together the
    intervals of all pairs hold with 95%. Fewer than four seeds give none.

    :param study: The runs. Only ``compare`` and ``tune`` make one.
    """

    def __init__(self, study: Study):
        self._study = study
        self._scores = {
            case.algo: {seed: run["score"] for seed, run in study.finished(case).items()} for case in study.cases
        }

    @property
    def runs(self) -> "DataFrame":
        """A row for each finished run: ``name``, ``seed``, ``score`` and ``seconds``."""
        return self._frame("score", "seconds")

    @property
    def failures(self) -> "DataFrame":
        """A row for each run that failed: ``name``, ``seed`` and ``error``."""
        return self._frame("error")

    def _frame(self, *columns: str) -> "DataFrame":
        from pandas import DataFrame

        rows = [
            [case.algo, seed, *map(run.get, columns)]
            for case in self._study.cases
            for seed, run in self._study.results(case).items()
            if columns[0] in run
        ]
        return DataFrame(rows, columns=["name", "seed", *columns])

    def plot(self) -> "Figure":
        """The training returns: the interquartile mean, in a band from the worst seed to the best. A rule is level."""
        from matplotlib import pyplot

        from sb3_ext.study import plot

        return plot.curves(self._study, make_figure=pyplot.figure)

    def _ranked(self) -> list[str]:
        means = {name: np.mean(list(scores.values())) for name, scores in self._scores.items() if scores}
        return sorted(means, key=lambda name: -means[name])

    @property
    def verdict(self) -> str:
        """A sentence for each rival of the one with the best mean."""
        if len(ranked := self._ranked()) < 2:
            return "No verdict: that needs finished runs of two."
        return "\n".join(self._against(ranked[0], rival, math.comb(len(ranked), 2)) for rival in ranked[1:])

    def _against(self, best: str, rival: str, n_pairs: int) -> str:
        first, second = self._scores[best], self._scores[rival]
        gaps, both = [first[seed] - second[seed] for seed in first if seed in second], f"{best!r} and {rival!r}"
        if len(gaps) < FEWEST_SEEDS:
            return f"Too few seeds to tell {both} apart: they share {len(gaps)}, and a verdict needs {FEWEST_SEEDS}."
        if math.fsum(gaps) < 0:  # The means were over different seeds.
            return self._against(rival, best, n_pairs)
        low, high = statistics.mean_interval(gaps, statistics.SIGNIFICANCE / n_pairs)
        gap = f"{tables.number(float(np.mean(gaps)))} ({tables.number(low)} to {tables.number(high)})"
        survivors = ", without the failed runs" * bool({best, rival} & set(self.failures["name"]))
        if low > 0:
            return f"{best!r} is better than {rival!r}, by {gap}{survivors}."
        if not any(gaps):
            return f"Cannot tell {both} apart: they scored the same on every seed{survivors}."
        return f"Cannot tell {both} apart: {len(gaps)} seeds are too few for a gap of {gap}{survivors}."

    def __repr__(self) -> str:
        wanted = {case.algo: len(case.seeds) for case in self._study.cases}
        rows = [["name", "seeds", "mean", "95% interval", "worst"]]
        for name in dict.fromkeys([*self._ranked(), *wanted]):
            scores, figures = list(self._scores[name].values()), ["", "", ""]
            if scores:
                interval = statistics.mean_interval(scores) if len(scores) > 1 else ()
                mean, worst = tables.number(float(np.mean(scores))), tables.number(min(scores))
                figures = [mean, " to ".join(map(tables.number, interval)), worst]
            seeds = f"{len(scores)}" + f" of {wanted[name]}" * (len(scores) < wanted[name])
            rows.append([" ".join(name.split()), seeds, *figures])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]
        failures = [f"{name!r} failed on seed {seed}. {error}" for name, seed, error in self.failures.to_numpy()]
        return "\n".join([f"Returns over {EPISODES} episodes for each seed:", *lines, "", *failures, self.verdict])
