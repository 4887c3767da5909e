"""Every finished episode of a model's life."""

from array import array
from collections.abc import Mapping
from operator import add

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.gymnasium_vector import FromVectorEnv
from sb3_ext.normalization.gymnasium_wrappers import REWARDS, Wrappers
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Infos, State

Episode = tuple[float, int]  # Its return and its length.
_COLUMNS = {"step": "q", "return": "d", "length": "q"}


class History(Stateful):
    """An episode takes 24 bytes."""

    def __init__(self) -> None:
        self.steps = 0  # Unlike `num_timesteps`, a new run does not reset it.
        self._columns: dict[str, array] = {name: array(kind) for name, kind in _COLUMNS.items()}

    def add(self, episode: Episode) -> None:
        for column, value in zip(self._columns.values(), (self.steps, *episode), strict=True):
            column.append(value)

    def add_step(self, ended: Episode | None) -> None:
        """For one that a worker took."""
        self.steps += 1
        if ended is not None:
            self.add(ended)

    def by_step(self) -> dict[int, Episode]:
        """Of a single environment."""
        return {step: (total, length) for step, total, length in zip(*self._columns.values(), strict=True)}

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.array(column) for name, column in self._columns.items()}

    def get_state(self) -> State:
        return {"steps": self.steps, **self.arrays()}

    def set_state(self, state: State) -> None:
        if state:
            columns = {
                name: np.asarray(state[name], kind).reshape(len(state["step"])) for name, kind in _COLUMNS.items()
            }
            self._columns = {name: array(_COLUMNS[name], values.tobytes()) for name, values in columns.items()}
            self.steps = int(state["steps"])


class OpenEpisodes(Stateful):
    """Adds up the rewards from before any normalisation, for where no ``Monitor`` has seen those."""

    state_names = ("totals", "starts", "count")

    def __init__(self) -> None:
        self.begin(0)
        self._monitored: list[bool] = []
        self._is_monitor_misled = False
        # Of Gymnasium's `NormalizeReward` around each environment.
        self._gammas: np.ndarray | None = None
        self._discounted = np.zeros(0)

    def begin(self, n_envs: int) -> None:
        self.totals, self.starts, self.count = [0.0] * n_envs, [0] * n_envs, 0

    def join(self, env: VecEnv) -> None:
        if not len(self.totals) == len(self.starts) == env.num_envs:
            self.begin(env.num_envs)
        core = env.unwrapped
        # Vector environments of users often leave SB3's questions unanswered.
        answers = isinstance(core, vec_env.DummyVecEnv | vec_env.SubprocVecEnv | FromVectorEnv)
        self._monitored = core.env_is_wrapped(Monitor) if answers else [False] * env.num_envs
        self._gammas = None
        if answers and Wrappers(core, REWARDS) and core.has_attr("discounted_reward"):
            self._gammas, self._discounted = np.array(core.get_attr("gamma")), _discounted_in(core)
        is_scaled = vec_env.unwrap_vec_normalize(env) is not None
        self._is_monitor_misled = self._gammas is not None or (
            is_scaled and vec_env.is_vecenv_wrapped(env, vec_env.VecMonitor)
        )

    def add_step(
        self, env: VecEnv, rewards: np.ndarray, ended: list[int], infos: Infos, gaps: np.ndarray | None
    ) -> None:
        """:param rewards: From before ``VecNormalize``."""
        if self._gammas is not None:  # The wrapper's running sum tells what it was paid.
            carried, self._discounted = self._gammas * self._discounted, _discounted_in(env.unwrapped)
            carried[[index for index in ended if not infos[index].get("TimeLimit.truncated")]] = 0
            rewards = self._discounted - carried
        self.totals = list(map(add, self.totals, rewards.tolist()))
        self.count += 1
        if gaps is not None:
            for index in gaps.nonzero()[0].tolist():
                self.totals[index], self.starts[index] = 0.0, self.count

    def end(self, index: int, info: Mapping[str, object]) -> Episode | None:
        """None where only a life was lost, and the game goes on."""
        total, length, score = self.totals[index], self.count - self.starts[index], info.get("episode")
        if isinstance(score, dict) and "r" in score and "l" in score:
            seen = _scalar(score["l"])
            # One that has seen fewer steps joined in mid-episode, at a load. One that has seen more lies further in.
            if seen > length or (seen == length and not self._is_monitor_misled):
                total, length = _scalar(score["r"]), int(seen)
        elif self._monitored[index] and not info.get("TimeLimit.truncated"):
            return None
        self.totals[index], self.starts[index] = 0.0, self.count
        return total, length


def _scalar(value: float | np.ndarray) -> float:
    return value.item() if isinstance(value, np.ndarray) else value


def _discounted_in(env: VecEnv) -> np.ndarray:
    return np.ravel(env.get_attr("discounted_reward")).astype(float)
