"""The statistics of Gymnasium's ``NormalizeObservation`` and ``NormalizeReward``, wherever in a ``VecEnv`` they are.

Each environment's wrapper has its own. As data they are one of SB3's ``RunningMeanStd``, with a row for each wrapper.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.wrappers.utils import RunningMeanStd as GymMeanStd
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

OBSERVATIONS, REWARDS = "obs_rms", "return_rms"
# Statistics and settings, by the names of the wrapper's attributes that hold them.
State: TypeAlias = dict[str, Any]


class VecNormalizeObservation(VecEnvWrapper):
    """Does the work of Gymnasium's wrapper for a bare ``VecEnv``. Its statistics move only while a model learns."""

    def __init__(self, venv: VecEnv, epsilon: float):
        super().__init__(venv, gym.spaces.Box(-np.inf, np.inf, venv.observation_space.shape, np.float32))
        self.obs_rms, self.epsilon = GymMeanStd(shape=self.observation_space.shape), epsilon
        self.training = False

    def normalize_obs(self, observations: np.ndarray) -> np.ndarray:
        return ((observations - self.obs_rms.mean) / np.sqrt(self.obs_rms.var + self.epsilon)).astype(np.float32)

    def _observe(self, observations: VecEnvObs) -> np.ndarray:
        self.old_obs = observations = np.asarray(observations)
        if self.training and np.isfinite(observations).all():
            self.obs_rms.update(observations)
        return self.normalize_obs(observations)

    def reset(self) -> np.ndarray:
        return self._observe(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        observations = self._observe(observations)
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self.normalize_obs(info["terminal_observation"])
        return observations, rewards, dones, infos


CLASSES: dict[str, tuple[type, ...]] = {
    OBSERVATIONS: (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation, VecNormalizeObservation),
    REWARDS: (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}


class _Frozen(GymMeanStd):
    """The wrappers' own switch has one name in both, so in another process only the outer one's can be reached."""

    def update(self, x: np.ndarray) -> None:
        pass


def layers_of(env: VecEnv | None) -> list[object]:
    """Every environment and wrapper that lives in this process, from the outside in."""
    layers: list[object] = [] if env is None else [env]
    for layer in layers:
        inner = [vars(layer).get(name) for name in ("venv", "vector", "env")]
        inner += several if isinstance(several := vars(layer).get("envs"), list | tuple) else []
        layers += [each for each in inner if isinstance(each, VecEnv | gym.Env | gym.vector.VectorEnv)]
    return layers


class Wrappers:
    """Those in an environment that keep statistics under this name. False if there are none."""

    def __init__(self, env: VecEnv | None, name: str = OBSERVATIONS):
        layers, self.name = layers_of(env), name
        self.local = [layer for layer in layers if isinstance(layer, CLASSES[name])]
        self.remote: SubprocVecEnv | gym.vector.AsyncVectorEnv | None = None
        for layer in () if self.local else layers:
            if isinstance(layer, SubprocVecEnv) and not layer.closed and all(layer.env_is_wrapped(CLASSES[name][0])):
                self.remote = layer
            elif isinstance(layer, gym.vector.AsyncVectorEnv) and not layer.closed:
                self.remote = layer if all(layer.call("has_wrapper_attr", name)) else None

    def __bool__(self) -> bool:
        return bool(self.local) or self.remote is not None

    def _get(self, name: str) -> list[Any]:
        return [getattr(each, name) for each in self.local] if self.remote is None else list(self.remote.get_attr(name))

    def _set(self, values: list[GymMeanStd]) -> None:
        if isinstance(self.remote, gym.vector.AsyncVectorEnv):
            self.remote.set_attr(self.name, values)
            return
        for index, value in enumerate(values):
            if self.remote is None:
                setattr(self.local[index], self.name, value)
            else:
                self.remote.env_method("set_wrapper_attr", self.name, value, indices=index)

    @property
    def epsilon(self) -> float:
        return float(self._get("epsilon")[0])

    def read(self) -> RunningMeanStd:
        return stacked(self._get(self.name))

    def write(self, rows: RunningMeanStd, kind: type[GymMeanStd] = GymMeanStd) -> None:
        """Give each wrapper its row, or if their numbers differ, all of them pooled."""
        own = self._get(self.name)
        if np.shape(own[0].mean) != rows.mean.shape[1:]:
            raise ValueError(
                f"The model's statistics have shape {rows.mean.shape[1:]}, and those of the environment's Gymnasium "
                f"wrapper {np.shape(own[0].mean)}. Pass the environment wrapped in that same order."
            )
        rows = rows if len(own) == len(rows.mean) else stacked([pooled(rows)] * len(own))
        values = [kind() for _ in own]
        for value, mean, var, count in zip(values, rows.mean, rows.var, np.ravel(rows.count), strict=True):
            value.mean, value.var, value.count = mean.copy(), var.copy(), float(count)
        self._set(values)

    @contextmanager
    def holding(self, rows: RunningMeanStd, is_frozen: bool = True) -> Iterator[None]:
        """In here they have these statistics, and afterwards their own again."""
        own = self._get(self.name)
        self.write(rows, _Frozen if is_frozen else GymMeanStd)
        try:
            yield
        finally:
            self._set(own)

    def idle(self) -> AbstractContextManager[None]:
        """A context in which they change nothing."""
        shape = np.shape(self._get(self.name)[0].mean)
        return self.holding(stacked([moments(np.zeros(shape), np.full(shape, 1 - self.epsilon), 1)]))


def moments(mean: np.ndarray, var: np.ndarray, count: Any) -> RunningMeanStd:
    result = RunningMeanStd()
    result.mean, result.var, result.count = mean, var, count
    return result


def stacked(each: Sequence[RunningMeanStd | GymMeanStd]) -> RunningMeanStd:
    return moments(*(np.array([getattr(one, name) for one in each]) for name in ("mean", "var", "count")))


def pooled(rows: RunningMeanStd) -> RunningMeanStd:
    """The count stays that of one wrapper, so that handing this to each of them counts nothing twice."""
    counts = np.ravel(rows.count)
    mean = np.average(rows.mean, 0, counts)
    return moments(mean, np.average(rows.var + np.square(rows.mean - mean), 0, counts), float(counts.mean()))


class Statistics:
    """Reads those of one environment again and again. False if its observations are not normalised in this way."""

    def __init__(self, env: VecEnv | None):
        self.observations = Wrappers(env)
        self.rewards = Wrappers(env if self.observations else None, REWARDS)

    def __bool__(self) -> bool:
        return bool(self.observations)

    def read(self) -> State | None:
        if not self:
            return None
        state = {each.name: each.read() for each in (self.observations, self.rewards) if each}
        return {**state, "epsilon": self.observations.epsilon}

    def write(self, state: State) -> None:
        for each in (self.observations, self.rewards):
            if each and each.name in state:
                each.write(state[each.name])


@contextmanager
def training(env: VecEnv | None) -> Iterator[None]:
    """Let the statistics of a ``VecNormalizeObservation`` move."""
    with ExitStack() as undo:
        for layer in layers_of(env):
            if isinstance(layer, VecNormalizeObservation):
                undo.callback(setattr, layer, "training", layer.training)
                layer.training = True
        yield
