"""The return and length of every episode that a model has finished in training, for its learning curve.

``OpenEpisodes`` adds up the episodes that are under way, and ``History`` keeps the finished ones. Returns are in the
environment's own units, from before any normalisation, whether or not there is a ``Monitor``.
"""

import math
from array import array
from collections.abc import Mapping
from numbers import Real

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.gymnasium_vector import FromVectorEnv
from sb3_ext.normalization.gymnasium_wrappers import REWARDS, Wrappers
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Infos, State

Episode = tuple[float, int, dict[str, float]]  # Its return, its length, and a `Monitor`'s `info_keywords`.
# What every monitor reports of an episode: the return, the length and the time.
_USUAL_REPORT_KEYS = frozenset(("r", "l", "t"))
# The history's columns, with the type codes of `array`: "q" is int64, and "d" is float64.
_TYPE_CODES = {"step": "q", "return": "d", "length": "q"}


class History(Stateful):
    """A table of the finished episodes: the step at which each ended, its return and its length, in 24 bytes.

    Each of a ``Monitor``'s ``info_keywords`` that is a number gets a further column, with NaN where it was not given.
    """

    def __init__(self) -> None:
        self.steps = 0  # All steps of the model's life. Unlike `num_timesteps`, a new run does not reset it.
        self._columns: dict[str, array] = {name: array(code) for name, code in _TYPE_CODES.items()}
        self._keywords: dict[str, array] = {}

    def add(self, episode: Episode) -> None:
        """Add an episode that has ended at the current step."""
        episode_return, length, keywords = episode
        for name in keywords:
            if name not in self._keywords:
                self._keywords[name] = array("d", [math.nan]) * len(self._columns["step"])
        for name, column in self._keywords.items():
            column.append(keywords.get(name, math.nan))
        self._columns["step"].append(self.steps)
        self._columns["return"].append(episode_return)
        self._columns["length"].append(length)

    def add_step(self, ended: Episode | None) -> None:
        """Count one step that a worker took, with the episode that it ended, if any."""
        self.steps += 1
        if ended is not None:
            self.add(ended)

    def by_step(self) -> dict[int, Episode]:
        """Return the episodes by their last step. This is for a single environment, where no two end at one step."""
        episodes = {}
        for row, (step, episode_return, length) in enumerate(zip(*self._columns.values(), strict=True)):
            episodes[step] = (episode_return, length, {name: column[row] for name, column in self._keywords.items()})
        return episodes

    def arrays(self) -> dict[str, np.ndarray]:
        """Return copies of the columns ``step``, ``return`` and ``length``, and of those for ``info_keywords``."""
        return _as_arrays(self._columns | self._keywords)

    def get_state(self) -> State:
        """Return the count of steps, and the columns."""
        return {"steps": self.steps, **_as_arrays(self._columns), "keywords": _as_arrays(self._keywords)}

    def set_state(self, state: State) -> None:
        """Replace the history with a saved one."""
        if not state:
            return
        n_episodes = len(state["step"])

        def as_column(values: np.ndarray, code: str) -> array:
            values = np.asarray(values, code).reshape(n_episodes)  # Raises if a damaged file's lengths differ.
            return array(code, values.tobytes())

        self._columns = {name: as_column(state[name], code) for name, code in _TYPE_CODES.items()}
        self._keywords = {name: as_column(values, "d") for name, values in state.get("keywords", {}).items()}
        self.steps = int(state["steps"])


class OpenEpisodes(Stateful):
    """Adds up each environment's current episode, for where no ``Monitor`` has seen its unnormalised rewards."""

    def __init__(self) -> None:
        self.returns = np.zeros(0)  # For each environment, the sum of its episode's rewards so far.
        self.starts = np.zeros(0, np.int64)  # For each environment, `n_vector_steps` when its episode began.
        self.n_vector_steps = 0
        self._has_monitor: list[bool] = []
        self._monitor_may_see_normalized = False
        # If each environment is wrapped in Gymnasium's `NormalizeReward`: their discounts and their running sums.
        self._gammas: np.ndarray | None = None
        self._discounted_sums = np.zeros(0)

    def get_state(self) -> State:
        """Return the open episodes' returns and starts, and the count of steps to which the starts refer."""
        return {"returns": self.returns.tolist(), "starts": self.starts.tolist(), "n_vector_steps": self.n_vector_steps}

    def set_state(self, state: State) -> None:
        """Take back what ``get_state`` gave."""
        self.returns = np.array(state.get("returns", ()), np.float64)
        self.starts = np.array(state.get("starts", ()), np.int64)
        self.n_vector_steps = state.get("n_vector_steps", 0)

    def begin(self, n_envs: int) -> None:
        """Start a new episode in each environment."""
        self.returns = np.zeros(n_envs)
        self.starts = np.zeros(n_envs, np.int64)
        self.n_vector_steps = 0

    def join(self, env: VecEnv) -> None:
        """Find out which wrappers in ``env`` report episodes, and which change the rewards."""
        if not len(self.returns) == len(self.starts) == env.num_envs:
            self.begin(env.num_envs)
        core = env.unwrapped
        self._has_monitor = [False] * env.num_envs
        self._gammas = None
        # Ask only the known classes: users' vector environments often leave these methods unimplemented.
        if isinstance(core, vec_env.DummyVecEnv | vec_env.SubprocVecEnv | FromVectorEnv):
            self._has_monitor = core.env_is_wrapped(Monitor)
            if Wrappers(core, REWARDS) and core.has_attr("discounted_reward"):
                self._gammas = np.array(core.get_attr("gamma"))
                self._discounted_sums = _discounted_sums_in(core)
        has_vec_normalize = vec_env.unwrap_vec_normalize(env) is not None
        has_both_vec_wrappers = has_vec_normalize and vec_env.is_vecenv_wrapped(env, vec_env.VecMonitor)
        self._monitor_may_see_normalized = self._gammas is not None or has_both_vec_wrappers

    def add_step(
        self, env: VecEnv, rewards: np.ndarray, ended: list[int], infos: Infos, autoresets: np.ndarray | None
    ) -> None:
        """Add a vector step's rewards to the returns.

        :param rewards: ``(n_envs,)``, from before ``VecNormalize``.
        :param ended: The environments whose episodes this step ended.
        :param autoresets: ``(n_envs,)``, true where this was an autoreset step; or None.
        """
        if self._gammas is not None:
            # `NormalizeReward` keeps `sum = gamma * sum * (1 - terminated) + reward`. Solve that for the raw reward.
            carried_over = self._gammas * self._discounted_sums
            terminated = [index for index in ended if not infos[index].get("TimeLimit.truncated")]
            carried_over[terminated] = 0
            self._discounted_sums = _discounted_sums_in(env.unwrapped)
            rewards = self._discounted_sums - carried_over
        if rewards.dtype != np.float32:  # A vector environment of the user's may give a type that kernels lack.
            rewards = rewards.astype(np.float64)
        rewards = rewards.reshape(len(self.returns))  # Raises for another size, which the kernel would not notice.
        self.n_vector_steps += 1
        _add_rewards(self.returns, self.starts, self.n_vector_steps, rewards, autoresets)

    def end(self, index: int, info: Mapping[str, object]) -> Episode | None:
        """End an environment's episode and return it. Return None where only a life was lost, and the game goes on."""
        episode_return = self.returns.item(index)
        length = self.n_vector_steps - self.starts.item(index)
        keywords = {}
        report = info.get("episode")
        if isinstance(report, dict) and "r" in report and "l" in report:
            keywords = _keywords_in(report)
            # A monitor that has seen more steps lies further in, and knows better. One that has seen fewer was
            # created in mid-episode, at a load.
            reported_length = _scalar(report["l"])
            if reported_length > length or (reported_length == length and not self._monitor_may_see_normalized):
                episode_return = _scalar(report["r"])
                length = int(reported_length)
        elif self._has_monitor[index] and not info.get("TimeLimit.truncated"):
            return None
        self.returns[index] = 0.0
        self.starts[index] = self.n_vector_steps
        return episode_return, length, keywords


@kernel
def _add_rewards(
    returns: np.ndarray, starts: np.ndarray, step: int, rewards: np.ndarray, autoresets: np.ndarray | None
) -> None:
    """Add each environment's reward to its entry of ``returns``. ``step`` is the count of vector steps so far."""
    for index in range(len(returns)):
        returns[index] += rewards[index]
        # An autoreset step belongs to no episode, so the next one starts after it.
        if autoresets is not None and autoresets[index]:
            returns[index] = 0.0
            starts[index] = step


def _as_arrays(columns: dict[str, array]) -> dict[str, np.ndarray]:
    return {name: np.array(column) for name, column in columns.items()}


def _keywords_in(report: dict[str, object]) -> dict[str, float]:
    """Pick out of a monitor's report the numbers that its ``info_keywords`` have added."""
    if _USUAL_REPORT_KEYS.issuperset(report):  # The usual case, which must be quick.
        return {}
    keywords = {}
    for name, value in report.items():
        if name in _USUAL_REPORT_KEYS or name in _TYPE_CODES or not isinstance(value, Real | np.bool_ | np.ndarray):
            continue
        number = np.asarray(value)
        if number.size == 1 and number.dtype.kind in "biuf":
            keywords[name] = float(number.item())
    return keywords


def _scalar(value: float | np.ndarray) -> float:
    return value.item() if isinstance(value, np.ndarray) else value


def _discounted_sums_in(env: VecEnv) -> np.ndarray:
    """Read the running sum of each environment's ``NormalizeReward``, ``(n_envs,)``."""
    return np.ravel(env.get_attr("discounted_reward")).astype(float)
