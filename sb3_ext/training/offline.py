"""Learning from logs: being built without an environment, updating alone, and being given one later."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import utils
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.datasets.demonstrations import spaces_of
from sb3_ext.training.off_policy import Trainer

_ONE_STEP = TrainFreq(1, TrainFrequencyUnit.STEP)


class AbsentEnv(gym.Env):
    """Stands where SB3 expects an environment: in the constructor, and for callbacks."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError("The model has no environment to play. Evaluate on one of its own, or call `set_env`.")

    step = reset


def absent_env(
    demonstrations: object, observation_space: spaces.Space | None, action_space: spaces.Space | None
) -> tuple[AbsentEnv, bool]:
    """For ``env=None``. Also says whether its observation space is only inferred."""
    if demonstrations is None:
        raise ValueError("`env` must be an environment or the id of one. It can be None only with `demonstrations`.")
    given = {"observation_space": observation_space, "action_space": action_space}
    for name, space in given.items():
        if space is not None and not isinstance(space, spaces.Space):
            raise ValueError(f"`{name}` must be a Gymnasium space, not {space!r:.200}")
    observation_space, action_space, is_inferred = spaces_of(demonstrations, observation_space, action_space)
    return AbsentEnv(observation_space, action_space), is_inferred


class _Relabelled(VecEnvWrapper):
    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


def fit_to_env(trainer: Trainer, env: VecEnv) -> VecEnv:
    """Fit a trainer that was built with ``env=None`` to an environment."""
    own, offered = trainer.observation_space, env.observation_space
    if trainer.is_space_inferred and get_obs_shape(offered) == get_obs_shape(own):
        if all(_reads_alike(*pair) for pair in zip(_parts(own), _parts(offered), strict=True)):
            # The networks read a Dict in the order of its keys.
            own = spaces.Dict([(key, offered[key]) for key in own]) if isinstance(own, spaces.Dict) else offered  # type: ignore[index]
        else:
            env = _Relabelled(env, observation_space=own)
    utils.check_for_correct_spaces(env, own, trainer.action_space)
    if not isinstance(env, _Relabelled):
        trainer.is_space_inferred = None
    if (old := trainer.built_buffer) is None or not old.size():  # It is built anew, for this environment.
        trainer.observation_space, trainer.n_envs = own, env.num_envs
        trainer.memory.set_up(trainer.settings.memory, own, trainer.action_space)
        if vars(trainer).pop("buffer", None) is not None and trainer.settings.demonstrations is None:
            trainer.add_demonstrations(trainer.buffer, getattr(old, "demonstrations", None))
    return env


def _parts(space: spaces.Space) -> list[Any]:
    return [space[key] for key in sorted(space.keys())] if isinstance(space, spaces.Dict) else [space]


def _reads_alike(inferred: spaces.Box, space: spaces.Space) -> bool:
    """Networks encode discrete observations and grids in their own ways, and integers would round the logs."""
    return (isinstance(space, spaces.Box) and len(space.shape) < 3 and space.dtype.kind == "f") or space == inferred


@contextmanager
def only_logs(trainer: Trainer) -> Iterator[None]:
    """Goes around a run in which updates draw on the demonstrations alone."""
    if trainer.demonstrations is None:
        raise ValueError("`learn_offline` needs `demonstrations`. They are not saved, so pass them when loading too.")
    if trainer.normalization.saved is not None:
        raise ValueError("This model was trained on normalised observations: pass `env=` when loading it")
    trainer.conservatism.is_offline = True
    if trainer.env is None:
        trainer.stand_in = DummyVecEnv([partial(AbsentEnv, trainer.observation_space, trainer.action_space)])
    try:
        yield
    finally:
        trainer.conservatism.is_offline, trainer.stand_in = False, None


def start_run(trainer: Trainer, n_updates: int, resets: bool) -> None:
    logs = trainer.demonstrations
    assert logs is not None
    trainer.driver.drop_rollout()
    trainer.observations = None  # type: ignore[assignment]  # Nothing watches the environment meanwhile.
    trainer.num_timesteps = 0 if resets else trainer.num_timesteps
    trainer.total_timesteps = trainer.num_timesteps + n_updates
    trainer.generators.start_run(not resets, is_seeded=trainer.settings.seed is not None)
    trainer.scaling.catch_up(trainer.buffer)
    trainer.fit_normalizer(logs)
    trainer.conservatism.measure(logs, trainer.normalization.vec_normalize)


def learn(
    trainer: Trainer,
    callback: BaseCallback,
    rounds: Iterator[int],
    train: Callable[[], None],
    log_interval: int | None,
    dump_logs: Callable[[], None],
) -> None:
    """Callbacks see each call of ``train`` as a rollout of one step."""

    def update() -> int:
        train()
        trainer.num_timesteps += 1
        return trainer.num_timesteps

    def as_locals(step: int) -> dict[str, object]:
        return {"dones": np.zeros(1, bool), "rewards": np.zeros(1, np.float32), "infos": [{}]}

    def log(step: int) -> None:
        if log_interval is not None and step % log_interval == 0:
            dump_logs()

    for _ in rounds:
        goes_on = trainer.driver.rollout(callback, _ONE_STEP, 1, update, as_locals, log).continue_training
        trainer.driver.drop_rollout()
        if not goes_on:
            break
    trainer.record_logs()


class UpdatesBar(ProgressBarCallback):
    def _on_step(self) -> bool:
        self.pbar.update()  # SB3's counts a step for each environment.
        return True
