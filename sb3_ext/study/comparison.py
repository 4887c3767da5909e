"""``compare``: train several candidates on the same seeds, and test which differences are more than luck."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import cloudpickle

from sb3_ext.study import running, tables
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.own_cases import EPISODES, MakeEnv, MakeModel, Task
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def compare(
    candidates: Mapping[str, MakeModel],
    make_env: MakeEnv | str,
    steps: int,
    *,
    seeds: int = 5,
    jobs: int | None = None,
    rules: Mapping[str, object] | None = None,
    max_episode_steps: int | None = None,
) -> "Comparison":
    """Train each candidate on several seeds, and say which differences those can show.

    A run's score is its mean return over 20 deterministic episodes. Runs with the same seed play the same episodes.
    A run that fails stops no other, and Ctrl-C returns those that have finished.

    :param candidates: By name, functions ``f(env, seed=...)`` that return an untrained model, of this package or of
        SB3. A function may wrap ``env``: the score still counts the rewards of ``env`` itself.
    :param make_env: A function or class that makes a new environment, or an id.
    :param steps: The steps of each run.
    :param seeds: How many runs each candidate gets.
    :param jobs: Runs at a time, each in a process with one thread; by default one for each core. 1 runs them in this
        process, where a debugger reaches them and nothing is pickled.
    :param rules: By name, baselines that need no training: controllers, or anything else that ``evaluate`` takes.
    :param max_episode_steps: Where to end a scored episode that the environment has not ended, as for ``evaluate``.
    """
    require("study", "compare", *running.REQUIRED_MODULES)
    if rules is None:
        rules = {}
    _check_candidates(candidates, rules)
    seed_range = range(checked("seeds", seeds, integer(1, 100_000)))
    n_processes = checked_jobs(jobs)
    task = Task.checked(make_env, steps, max_episode_steps)
    cases = [task.controller_case(name, controller, seed_range) for name, controller in rules.items()]
    cases += [task.model_case(name, make_model, seed_range) for name, make_model in candidates.items()]
    if n_processes is not None:
        check_sendable(cases)

    study = Study(None, cases)
    runs = study.missing()
    try:
        running.train_and_print(study, runs, len(runs), n_processes)
    except KeyboardInterrupt:
        print("Interrupted. The result has the runs that had finished.", file=sys.stderr)
    else:
        running.check_some_finished(study)
    return Comparison(study)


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
            cloudpickle.dumps(case)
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
        """A row for each finished run: ``name``, ``seed``, ``score`` and ``seconds``."""
        return self._frame("score", "seconds")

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

    def plot(self) -> "Figure":
        """Plot the training returns: the interquartile mean, in a band from the worst seed to the best.

        A baseline from ``rules`` is a horizontal line at its score.
        """
        from matplotlib import pyplot

        from sb3_ext.study import plot

        return plot.curves(self._study, make_figure=pyplot.figure)

    @property
    def verdict(self) -> str:
        """The row with the highest interquartile mean against each other row, in a sentence for each."""
        return "\n".join(tables.verdicts(self._study, self._study.cases))

    def __repr__(self) -> str:
        return f"A seed's score is its mean return over {EPISODES} episodes.\n\n{tables.summary(self._study)}"
