"""``compare``: train several candidates on the same seeds, and test which differences are more than luck."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_ext.evaluation.measures import checked_info_keys
from sb3_ext.study import code, curve, running, sending, tables
from sb3_ext.study.cases import RUNS_FILE, Case, Result, Study
from sb3_ext.study.own_cases import EPISODES, MakeEnv, MakeModel, Task
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# The columns that `Comparison.runs` has besides those of `info_keys`.
_RUN_COLUMNS = ("name", "seed", "score", "seconds", "model")
_MOST_EVALUATIONS = 10_000


def compare(
    candidates: Mapping[str, MakeModel],
    make_env: MakeEnv | str,
    steps: int | Mapping[str, int],
    *,
    seeds: int = 5,
    jobs: int | None = None,
    rules: Mapping[str, object] | None = None,
    max_episode_steps: int | None = None,
    info_keys: Sequence[str] = (),
    n_evaluations: int = 0,
    folder: str | os.PathLike | None = None,
) -> "Comparison":
    """Train each candidate on several seeds, and say which differences those can show.

    A run's score is its mean return over 20 deterministic episodes. Runs with the same seed play the same episodes.
    A run that fails stops no other, and Ctrl-C returns those that have finished.

    :param candidates: By name, functions ``f(env, seed=...)`` that return an untrained model, of this package or of
        SB3. A function may wrap ``env``: the score still counts the rewards of ``env`` itself.
    :param make_env: A function or class that makes a new environment, or an id.
    :param steps: The steps of each run, or a dict that gives them for each candidate by its name.
    :param seeds: How many runs each candidate gets.
    :param jobs: Runs at a time, each in a process with one thread; by default one for each core. 1 runs them in this
        process, where a debugger reaches them and nothing is pickled.
    :param rules: By name, baselines that need no training: controllers, or anything else that ``evaluate`` takes.
    :param max_episode_steps: Where to end a scored episode that the environment has not ended, as for ``evaluate``.
    :param info_keys: Entries of ``info`` to measure in the scored episodes, as for ``evaluate_episodes``. The report
        and ``runs`` get a column for each, with its mean over the episodes.
    :param n_evaluations: How often to score each run in its course, at evenly spaced steps up to its end. ``curves``
        and ``plot`` then show those scores, and not the returns of training.
    :param folder: Keeps each finished run and its model. A later call trains only the runs that it lacks, and those
        whose candidate, environment or steps have changed.
    """
    require("study", "compare", *running.REQUIRED_MODULES)
    if rules is None:
        rules = {}
    _check_candidates(candidates, rules)
    seed_range = range(checked("seeds", seeds, integer(1, 100_000)))
    n_processes = checked_jobs(jobs)
    steps_by_name = _checked_steps(steps, candidates)
    task = replace(
        Task.checked(make_env, max_episode_steps),
        info_keys=checked_info_keys(info_keys, taken=_RUN_COLUMNS),
        n_evaluations=checked("n_evaluations", n_evaluations, integer(0, _MOST_EVALUATIONS)),
        folder=None if folder is None else Path(folder).expanduser().absolute(),
    )
    cases = [task.controller_case(name, controller, seed_range) for name, controller in rules.items()]
    cases += [task.model_case(name, make, steps_by_name[name], seed_range) for name, make in candidates.items()]
    if n_processes is not None:
        check_sendable(cases)

    study = _open_study(task.folder, cases)
    runs = study.missing()
    try:
        running.train_and_print(study, runs, len(runs), n_processes)
    except KeyboardInterrupt:
        print("Interrupted. The result has the runs that had finished.", file=sys.stderr)
    else:
        running.check_some_finished(study)
    return Comparison(study)


def _checked_steps(steps: int | Mapping[str, int], candidates: Mapping[str, MakeModel]) -> dict[str, int]:
    """Give the steps of each candidate's runs."""
    if not isinstance(steps, Mapping):
        return dict.fromkeys(candidates, checked("steps", steps, integer(1)))
    if steps.keys() != candidates.keys():
        raise ValueError(f"`steps` must have an entry for each candidate, {list(candidates)}, not {list(steps)!s:.200}")
    return {name: checked(f"steps[{name!r}]", value, integer(1)) for name, value in steps.items()}


def _open_study(folder: Path | None, cases: list[Case]) -> Study:
    """Make the study, with the runs that ``folder`` has kept and that are still true of today's code."""
    if folder is None:
        return Study(None, cases)
    fingerprint_of = cache(code.fingerprint)

    def is_current(result: Result) -> bool:
        return "model" in result and (folder / result["model"]).is_file() and code.is_unchanged(result, fingerprint_of)

    folder.mkdir(parents=True, exist_ok=True)
    return Study(folder / RUNS_FILE, cases, is_current)


def _check_candidates(candidates: Mapping[str, MakeModel], rules: Mapping[str, object]) -> None:
    for argument, given in {"candidates": candidates, "rules": rules}.items():
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise ValueError(f"`{argument}` must be a dict whose keys are names, not {given!r:.200}")
    for name, make_model in candidates.items():
        if not callable(make_model):
            raise ValueError(f"The candidate {name!r} must be a function `f(env, seed=...)` that makes a new model")
        if name in rules:
            raise ValueError(f"{name!r} is the name of a candidate and of a rule. Rename one of them.")
    if not candidates and not rules:
        raise ValueError("`candidates` is empty. Give at least one, as in {'dqn': DQN.auto}.")


def checked_jobs(jobs: int | None) -> int | None:
    """Turn the user's ``jobs`` into the number of worker processes, or None for runs in this process."""
    from loky import cpu_count

    if jobs is None:
        return cpu_count()
    jobs = checked("jobs", jobs, integer(1))
    return None if jobs == 1 else jobs


def check_sendable(cases: list[Case]) -> None:
    """Raise ``ValueError`` for a case that cannot be pickled for a worker process."""
    for case in cases:
        try:
            sending.pickled(case)
        except Exception as error:
            raise ValueError(
                f"{case.algo!r} or `make_env` cannot be sent to another process: {error}. Create what it needs inside "
                "it, or pass `jobs=1`."
            ) from error


class Comparison:
    """What ``compare`` returns. It prints as the report that ``sb3-ext compare`` writes.

    The table tests each row against the first: the first of ``rules``, or else the first candidate. A verdict needs
    p < 0.05 in a two-sided Mann-Whitney test of the seeds' scores, which takes at least four seeds each.

    :param study: The runs. Only ``compare`` and ``tune`` make one.
    """

    def __init__(self, study: Study):
        self._study = study

    @property
    def runs(self) -> "DataFrame":
        """A row for each finished run: ``name``, ``seed``, ``score``, ``seconds``, and each of ``info_keys``.

        With a ``folder``, the column ``model`` has the path of each candidate's saved model.
        """
        from pandas import DataFrame

        frame = self._frame("score", "seconds")
        results = [result for case in self._study.cases for result in self._study.finished(case).values()]
        frame = frame.join(DataFrame([result.get("measures", {}) for result in results]))
        if self._study.path is not None:
            folder = self._study.path.parent
            frame["model"] = [str(folder / result["model"]) if "model" in result else None for result in results]
        return frame

    @property
    def curves(self) -> "DataFrame":
        """A row for each point of each candidate's runs: ``name``, ``seed``, ``step``, ``seconds`` and ``score``.

        With ``n_evaluations``, the points are evaluations, and ``seconds`` is the time that training alone had taken.
        Otherwise ``score`` is the return of the latest training episodes, and ``seconds`` is NaN.
        """
        from pandas import DataFrame

        rows = []
        for case in self._study.cases:
            for seed, result in self._study.finished(case).items():
                rows += [[case.algo, seed, *point] for point in curve.points_of(result)]
        return DataFrame(rows, columns=["name", "seed", "step", "seconds", "score"])

    @property
    def failures(self) -> "DataFrame":
        """A row for each run that failed: ``name``, ``seed`` and ``error``."""
        return self._frame("error")

    def _frame(self, *columns: str) -> "DataFrame":
        """Tabulate these entries of each result that has the first of them."""
        from pandas import DataFrame

        rows = []
        for case in self._study.cases:
            for seed, result in self._study.results(case).items():
                if columns[0] in result:
                    rows.append([case.algo, seed, *(result.get(column) for column in columns)])
        return DataFrame(rows, columns=["name", "seed", *columns])

    def plot(self, x: str = "step") -> "Figure":
        """Plot ``curves``: the interquartile mean over the seeds, in its 95% confidence band.

        A baseline from ``rules`` is a horizontal line at its score.

        :param x: ``"step"``, or with ``n_evaluations`` also ``"seconds"``.
        """
        from matplotlib import pyplot

        from sb3_ext.study import plot

        return plot.curves(self._study, make_figure=pyplot.figure, x=x)

    @property
    def verdict(self) -> str:
        """The row with the highest interquartile mean against each other row, in a sentence for each."""
        return "\n".join(tables.verdicts(self._study, self._study.cases))

    def __repr__(self) -> str:
        return f"A seed's score is its mean return over {EPISODES} episodes.\n\n{tables.summary(self._study)}"
