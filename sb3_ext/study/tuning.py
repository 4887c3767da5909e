"""``tune``: search around the settings of ``auto``, in three rounds.

1. Search: Optuna proposes settings, and each trains on one seed.
2. Final: ``auto`` and the best tenth train on three more seeds, which choose the winner.
3. Rescoring: the winner and ``auto`` train on five fresh seeds, which give the score that is reported.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from sb3_ext.algorithms import presets
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.algorithms.ppo import PPO
from sb3_ext.registry import Candidates
from sb3_ext.schedules import linear
from sb3_ext.study import running, tables
from sb3_ext.study.cases import Case, Run, Study
from sb3_ext.study.comparison import Comparison, check_sendable, checked_jobs
from sb3_ext.study.own_cases import MakeEnv, MakeModel, Task
from sb3_ext.utils.checks import Keywords, checked, integer
from sb3_ext.utils.extras import require
from sb3_ext.utils.global_generators import globals_kept

if TYPE_CHECKING:
    import optuna
    from pandas import DataFrame

# Each round has seeds of its own, so that luck in one is not carried into the next.
_SEARCH_SEEDS = range(1)
_FINAL_SEEDS = range(1, 4)
_FRESH_SEEDS = range(4, 9)
# One trial in this many goes on to the final.
_TRIALS_PER_FINALIST = 10
# Where a class offers a range for a setting, these multiples of `auto`'s value are tried.
_FACTORS = (1 / 4, 1 / 2, 2, 4)
# Where it offers a list, the choices within this factor of `auto`'s value are tried.
_MAX_FACTOR = 5
# The parameters of a search space that are not named after their setting.
_SETTING_OF_PARAMETER = {"noise_scale": "action_noise_std"}

# The values to try for each setting, by their position. 0 is `auto`'s value, -1 the next lower, and 1 the next higher.
SearchSpace = dict[str, dict[int, object]]


@dataclass(repr=False)
class Tuning:
    """What ``tune`` returns. It prints as the settings, and their comparison with those of ``auto``.

    :param settings: For ``Class.auto(env, **settings)``: what is changed, and the fixed ones.
    :param score: Their mean score on seeds that had no part in choosing them. None if no such run finished.
    :param trials: A row for each finished trial: its ``score`` on one seed, and the settings that were searched.
    :param comparison: ``"tuned"`` against ``"auto"`` on those fresh seeds; only ``"auto"`` if nothing beat it.
    """

    settings: Keywords
    score: float | None
    trials: "DataFrame"
    comparison: Comparison

    def __repr__(self) -> str:
        best = f"Best settings of {len(self.trials)} trials: {self.settings}"
        if self.score is None:
            return f"{best}\nThey were not rescored, and may be luck."
        if "tuned" not in set(self.comparison.runs["name"]):
            return f"{best}\nNothing beat `auto`, which scores {tables.number(self.score)} on fresh seeds."
        return f"{best}\nOn fresh seeds, they score {tables.number(self.score)}.\n\n{self.comparison}"


def tune(
    algorithm: type[OffPolicy | PPO],
    make_env: MakeEnv | str,
    steps: int,
    *,
    trials: int = 30,
    jobs: int | None = None,
    max_episode_steps: int | None = None,
    **fixed: object,
) -> Tuning:
    """Search around the numbers that ``auto`` sets, with Optuna.

    Each trial is one run, and the first is ``auto`` as it is. Then ``auto`` and the best tenth train on three more
    seeds, which choose the winner. The winner and ``auto`` train on five fresh seeds, which give the score. Runs are
    scored as in ``compare``. A run that fails stops no other, and Ctrl-C returns the best so far.

    :param algorithm: A class that has ``auto``.
    :param make_env: A function or class that makes a new environment, or an id.
    :param steps: The steps of each run. Settings suit the length that they were tuned for.
    :param trials: How many settings to try.
    :param jobs: As for ``compare``. With more than 1, the trials depend on the order in which runs finish.
    :param max_episode_steps: Where to end a scored episode that the environment has not ended, as for ``evaluate``.
    :param fixed: Settings for every run, which are not searched.
    """
    require("study", "tune", "optuna", *running.REQUIRED_MODULES)
    if not (isinstance(algorithm, type) and issubclass(algorithm, OffPolicy | PPO)):
        raise TypeError(f"`tune` needs a class of sb3_ext that has `auto`, such as DQN or SAC, not {algorithm!r:.200}")
    if "seed" in fixed:
        raise ValueError("`seed` cannot be fixed: `tune` needs several, and chooses them")
    trials = checked("trials", trials, integer(1))
    n_processes = checked_jobs(jobs)
    steps = checked("steps", steps, integer(1))
    task = Task.checked(make_env, max_episode_steps)
    with globals_kept(), closing(task.new_env()) as env:
        space = _search_space(algorithm.auto(env, **fixed), fixed)

    tuner = _Tuner(task, steps, algorithm.auto, space, fixed, n_processes)
    try:
        tuner.search(trials)
        tuner.choose_winner(n_finalists=max(trials // _TRIALS_PER_FINALIST, 1))
        tuner.rescore()
    except KeyboardInterrupt:
        print("Interrupted. The result has the best settings so far.", file=sys.stderr)
    return tuner.result()


class _Tuner:
    """The three rounds of ``tune``, each with a study of its own. ``result`` may be called at any point."""

    def __init__(
        self, task: Task, steps: int, auto: MakeModel, space: SearchSpace, fixed: Keywords, n_processes: int | None
    ):
        self._task = task
        self._steps = steps
        self._auto = auto
        self._space = space
        self._fixed = fixed
        self._n_processes = n_processes
        self._changes: dict[str, Keywords] = {"auto": {}}  # By a case's name, how its settings differ from `auto`'s.
        self._search = Study(None, [])
        self._final = Study(None, [])
        self._fresh = Study(None, [])
        self._winner: str | None = None
        if n_processes is not None:
            check_sendable([self._case("auto", _SEARCH_SEEDS)])

    def search(self, n_trials: int) -> None:
        """Train each of Optuna's proposals on one seed."""
        with _quiet_optimizer() as optimizer:
            running.train_and_print(self._search, self._proposals(optimizer, n_trials), n_trials, self._n_processes)
        running.check_some_finished(self._search)

    def choose_winner(self, n_finalists: int) -> None:
        """Train ``auto`` and the best trials on more seeds, and take the best of them."""
        finalists = list(dict.fromkeys(["auto", *_ranked(self._search)[:n_finalists]]))
        if len(finalists) > 1:
            self._train(self._final, finalists, _FINAL_SEEDS)
        self._winner = _best(self._final)
        self._changes["tuned"] = self._changes[self._winner]

    def rescore(self) -> None:
        """Train the winner and ``auto`` on seeds that had no part in the choice."""
        names = ["tuned", "auto"] if self._changes["tuned"] else ["auto"]
        self._train(self._fresh, names, _FRESH_SEEDS)

    def result(self) -> Tuning:
        """Report the winner or, if the final has not ended, the best trial so far."""
        from pandas import DataFrame

        winner = self._winner or _best(self._search)
        fresh_scores = self._fresh.scores(self._fresh.cases[0]) if self._fresh.cases else []
        autos_values = {name: values[0] for name, values in self._space.items()}
        rows = []
        for case in self._search.cases:
            for score in self._search.scores(case):
                rows.append({"score": score, **autos_values, **self._changes[case.algo]})
        return Tuning(
            settings=self._changes[winner] | self._fixed,
            score=float(np.mean(fresh_scores)) if fresh_scores else None,
            trials=DataFrame(rows),
            comparison=Comparison(self._fresh),
        )

    def _case(self, name: str, seeds: range) -> Case:
        make_model = partial(self._auto, **self._changes[name], **self._fixed)
        return self._task.model_case(name, make_model, self._steps, seeds)

    def _train(self, study: Study, names: list[str], seeds: range) -> None:
        study.cases += [self._case(name, seeds) for name in names]
        runs = study.missing()
        running.train_and_print(study, runs, len(runs), self._n_processes)

    def _proposals(self, optimizer: "optuna.Study", n_trials: int) -> Iterator[Run]:
        """Yield the run of each trial. Before each, Optuna is told the scores that have come in since the last."""
        optimizer.enqueue_trial(dict.fromkeys(self._space, 0))  # The first trial is `auto` as it is.
        unreported: dict[Case, optuna.Trial] = {}
        for number in range(n_trials):
            for case in list(unreported):
                if self._search.results(case):
                    scores = self._search.scores(case)
                    # A failure counts as the worst score, or the search would never learn to avoid it.
                    optimizer.tell(unreported.pop(case), scores[0] if scores else -np.inf)

            trial = optimizer.ask()
            name = f"trial {number}" if number else "auto"
            self._changes[name] = self._suggest_changes(trial)
            case = self._case(name, _SEARCH_SEEDS)
            self._search.cases.append(case)
            unreported[case] = trial
            yield case, _SEARCH_SEEDS[0]

    def _suggest_changes(self, trial: "optuna.Trial") -> Keywords:
        """Let Optuna choose a position for each setting, and give the settings that then differ from ``auto``'s."""
        changes = {}
        for name, values in self._space.items():
            position = trial.suggest_int(name, min(values), max(values))
            if position != 0:
                changes[name] = values[position]
        return changes


def _ranked(study: Study) -> list[str]:
    """List the names of the cases that finished every run, from the best mean down. The earlier case wins a tie."""
    means = {}
    for case in study.cases:
        scores = study.scores(case)
        if len(scores) == len(case.seeds):
            means[case.algo] = np.mean(scores)
    return sorted(means, key=lambda name: -means[name])


def _best(study: Study) -> str:
    """Name the best case of a study, or ``auto`` if none has finished."""
    ranked = _ranked(study)
    return ranked[0] if ranked else "auto"


@contextmanager
def _quiet_optimizer() -> Iterator["optuna.Study"]:
    """Make a seeded Optuna study. Its log is turned down meanwhile, since the lines of progress say it all."""
    import optuna

    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    finally:
        optuna.logging.set_verbosity(level)


# ---- The search space


def _search_space(model: OffPolicy | PPO, fixed: Mapping[str, object]) -> SearchSpace:
    """List values near a model's own, for each positive number that its class offers for a search.

    :param fixed: Settings that are not searched. Nor are those that they rule out.
    """
    space: SearchSpace = {}
    not_searched = {*presets.displaced_by(fixed), *fixed}
    for parameter, offered in model.registration.search.items():
        name = _SETTING_OF_PARAMETER.get(parameter, parameter)
        has_no_effect = name == "priority_alpha" and not model.prioritized  # type: ignore[union-attr]
        if name in not_searched or has_no_effect:
            continue
        setting = getattr(model, name, None)
        setting = getattr(setting, "frequency", setting)  # The number in a `TrainFreq`.
        centre = setting.start if isinstance(setting, linear) else setting
        if not isinstance(centre, int | float) or isinstance(centre, bool) or centre <= 0:
            continue
        values = sorted({*_values_near(centre, offered), centre})
        if len(values) > 1:
            positions = enumerate(values, start=-values.index(centre))
            space[name] = {position: _in_form_of(setting, value) for position, value in positions}
    return space


def _values_near(centre: float, offered: Candidates) -> list[float]:
    """Pick values around ``centre`` from a range ``(low, high)`` or from a list of choices."""
    if isinstance(offered, tuple):
        low = min(offered[0], centre)
        high = max(offered[1], centre)
        multiples = [centre * factor for factor in _FACTORS]
        return [_rounded(value) for value in multiples if low <= value <= high]
    numbers = [choice for choice in offered if isinstance(choice, int | float)]
    return [number for number in numbers if centre / _MAX_FACTOR <= number <= centre * _MAX_FACTOR]


def _in_form_of(setting: object, value: float) -> object:
    """Give ``value`` or, if the setting is a schedule, that schedule scaled to start at ``value``.

    The schedule is given as text, so that the settings stay plain values.
    """
    if not isinstance(setting, linear):
        return value
    end = _rounded(setting.end * value / setting.start)
    return repr(linear(value, end, setting.until))


def _rounded(value: float) -> float:
    """Round to three significant digits, for settings that are easy to read."""
    return float(f"{value:.3g}")
