"""``tune``, and its result."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from sb3_ext.algorithms import presets
from sb3_ext.algorithms.off_policy import OffPolicy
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
_SEARCH_SEEDS, _FINAL_SEEDS, _FRESH_SEEDS = range(1), range(1, 4), range(4, 9)
_FACTORS = (1 / 4, 1 / 2, 1, 2, 4)
_FURTHEST_CHOICE = 5  # As a factor.
_SETTING_OF = {"noise_scale": "action_noise_std"}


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
    algorithm: type[OffPolicy],
    make_env: MakeEnv | str,
    steps: int,
    *,
    trials: int = 30,
    jobs: int | None = None,
    max_episode_steps: int | None = None,
    **fixed: object,
) -> Tuning:
    """Search around the numbers that ``auto`` sets, with Optuna.

    Each trial is one run, and the first is ``auto`` as it is. That and the best tenth then train on three more seeds,
    which choose the winner. It and ``auto`` train on five fresh ones, which give the score. Runs are scored as in
    ``compare``. One that fails stops no other, and Ctrl-C returns the best so far.

    :param algorithm: A class that has ``auto``.
    :param make_env: A function or class that makes a new environment, or an id.
    :param steps: The steps of each run. Settings suit the length that they were tuned for.
    :param trials: How many settings to try.
    :param jobs: As for ``compare``. With more than 1, the trials depend on the order in which runs finish.
    :param max_episode_steps: Where to end a scored episode that the environment has not ended, as for ``evaluate``.
    :param fixed: Settings for every run, which are not searched.
    """
    require("study", "tune", "optuna", *running.MODULES)
    from pandas import DataFrame

    if not (isinstance(algorithm, type) and issubclass(algorithm, OffPolicy)):
        raise TypeError(f"`tune` needs a class of sb3_ext that has `auto`, such as DQN or SAC, not {algorithm!r:.200}")
    if "seed" in fixed:
        raise ValueError("`seed` cannot be fixed: `tune` needs several, and chooses them")
    trials = checked("trials", trials, integer(1))
    jobs = checked_jobs(jobs)
    task = Task.checked(make_env, steps, max_episode_steps)
    with globals_kept(), closing(task.env()) as env:
        space = _around(algorithm.auto(env, **fixed), fixed)
    changes: dict[str, Keywords] = {"auto": {}}
    auto: MakeModel = algorithm.auto

    def case(name: str, seeds: range) -> Case:
        return task.of_model(name, partial(auto, **changes[name], **fixed), seeds)

    check_sendable([case("auto", _SEARCH_SEEDS)], jobs)
    search, final, fresh = Study(None, []), Study(None, []), Study(None, [])

    def proposals(optimizer: "optuna.Study") -> Iterator[Run]:
        optimizer.enqueue_trial(dict.fromkeys(space, 0))
        untold: dict[Case, optuna.Trial] = {}
        for number in range(trials):
            for each in [each for each in untold if search.results(each)]:
                # A failure counts as the worst, or the search would never learn to avoid it.
                optimizer.tell(untold.pop(each), (search.scores(each) or [-np.inf])[0])
            trial, name = optimizer.ask(), f"trial {number}" if number else "auto"
            picks = {key: trial.suggest_int(key, min(values), max(values)) for key, values in space.items()}
            changes[name] = {key: space[key][pick] for key, pick in picks.items() if pick}
            search.cases.append(new := case(name, _SEARCH_SEEDS))
            untold[new] = trial
            yield new, _SEARCH_SEEDS[0]

    best = None
    try:
        with _optimizer() as optimizer:
            running.show(search, proposals(optimizer), trials, jobs)
        running.check_some_finished(search)
        if len(finalists := dict.fromkeys(["auto", *_ranked(search)[: max(trials // 10, 1)]])) > 1:
            final.cases += [case(name, _FINAL_SEEDS) for name in finalists]
            running.show(final, final.missing(), len(final.missing()), jobs)
        best = next(iter(_ranked(final)), "auto")
        changes["tuned"] = changes[best]
        fresh.cases += [case(name, _FRESH_SEEDS) for name in ("tuned", "auto")[not changes[best] :]]
        running.show(fresh, fresh.missing(), len(fresh.missing()), jobs)
    except KeyboardInterrupt:
        print("Interrupted. The result has the best settings so far.", file=sys.stderr)
    best = best or next(iter(_ranked(search)), "auto")
    scores = fresh.scores(fresh.cases[0]) if fresh.cases else []
    own = {name: values[0] for name, values in space.items()}
    rows = [{"score": score, **own, **changes[each.algo]} for each in search.cases for score in search.scores(each)]
    return Tuning(changes[best] | fixed, float(np.mean(scores)) if scores else None, DataFrame(rows), Comparison(fresh))


def _ranked(study: Study) -> list[str]:
    """The names of the cases that finished every run, from the best mean down. The earlier wins a tie."""
    means = {case.algo: np.mean(scores) for case in study.cases if len(scores := study.scores(case)) == len(case.seeds)}
    return sorted(means, key=lambda name: -means[name])


@contextmanager
def _optimizer() -> Iterator["optuna.Study"]:
    import optuna

    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # The progress says it all.
    try:
        yield optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    finally:
        optuna.logging.set_verbosity(level)


def _around(model: OffPolicy, fixed: Mapping[str, object]) -> dict[str, dict[int, object]]:
    """For each number that the class offers for a search, values by their place. The model's own is at 0."""
    space: dict[str, dict[int, object]] = {}
    fixed = {**presets.displaced_by(fixed), **fixed}
    for key, offered in model.registration.search.items():
        name = _SETTING_OF.get(key, key)
        own = getattr(value := getattr(model, name, None), "frequency", value)
        size = own.start if isinstance(own, linear) else own
        is_idle = name == "priority_alpha" and not model.prioritized  # type: ignore[attr-defined]
        if name in fixed or is_idle or not isinstance(size, int | float) or isinstance(size, bool) or size <= 0:
            continue
        if isinstance(offered, tuple):
            low, high = min(offered[0], size), max(offered[1], size)
            near = [
                float(f"{size * factor:.3g}") for factor in _FACTORS if factor != 1 and low <= size * factor <= high
            ]
        else:
            numbers = [each for each in offered if isinstance(each, int | float)]
            near = [each for each in numbers if size / _FURTHEST_CHOICE <= each <= size * _FURTHEST_CHOICE]
        if len(ladder := sorted({*near, size})) > 1:
            space[name] = {place: _like(own, each) for place, each in enumerate(ladder, -ladder.index(size))}
    return space


def _like(own: object, size: float) -> object:
    """A schedule keeps its shape, and is given as text, so that the settings are plain values."""
    if not isinstance(own, linear):
        return size
    return repr(linear(size, float(f"{own.end * size / own.start:.3g}"), own.until))
