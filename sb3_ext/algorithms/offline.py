"""A model's side of learning from logs: being built without an environment, updating alone, and meeting one later."""

import time
from collections import deque
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import utils
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_ext._checks import checked, integer
from sb3_ext._spaces import take
from sb3_ext.saving import normalization
from sb3_ext.saving.demonstrations import add_demonstrations, spaces_of

_STATISTICS_SAMPLE = 10_000
_ONE_STEP = TrainFreq(1, TrainFrequencyUnit.STEP)
_EPSILON_AFTER_LOGS = 0.1


class Absent(gym.Env):
    """Stands where SB3 expects an environment: in the constructor, and for callbacks."""

    def __init__(self, observation_space: Any, action_space: Any):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("The model has no environment to play. Evaluate on one of its own, or call `set_env`.")

    step = reset


def absent_env(demonstrations: Any, observation_space: Any, action_space: Any) -> tuple[Absent, bool]:
    """For ``env=None``. Also says whether its observation space is only inferred."""
    if demonstrations is None:
        raise ValueError("`env` must be an environment or the id of one. It can be None only with `demonstrations`.")
    given = {"observation_space": observation_space, "action_space": action_space}
    for name, space in given.items():
        if space is not None and not isinstance(space, spaces.Space):
            raise ValueError(f"`{name}` must be a Gymnasium space, not {space!r:.200}")
    observation_space, action_space, is_inferred = spaces_of(demonstrations, observation_space, action_space)
    return Absent(observation_space, action_space), is_inferred


class _Relabelled(VecEnvWrapper):
    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        return self.venv.step_wait()


def meet(model: Any, env: VecEnv) -> VecEnv:
    """Fit a model that was built with ``env=None`` to an environment."""
    own, offered = model.observation_space, env.observation_space
    if model._is_space_inferred and get_obs_shape(offered) == get_obs_shape(own):
        if all(_reads_alike(*pair) for pair in zip(_parts(own), _parts(offered), strict=True)):
            own = offered
        else:
            env = _Relabelled(env, observation_space=own)
    utils.check_for_correct_spaces(env, own, model.action_space)
    if not isinstance(env, _Relabelled):
        del model._is_space_inferred
    if (old := vars(model).get("replay_buffer")) is None or not old.size():  # It is built anew, for this environment.
        model.observation_space, model.n_envs = own, env.num_envs
        if vars(model).pop("replay_buffer", None) is not None and model.demonstrations is None:
            add_demonstrations(model.replay_buffer, getattr(old, "demonstrations", None))
    return env


def _parts(space: spaces.Space) -> list[Any]:
    return [space[key] for key in sorted(space.keys())] if isinstance(space, spaces.Dict) else [space]


def _reads_alike(inferred: spaces.Box, space: spaces.Space) -> bool:
    """Networks encode discrete observations and grids in their own ways, and integers would round the logs."""
    return (isinstance(space, spaces.Box) and len(space.shape) < 3 and space.dtype.kind == "f") or space == inferred


def fit_normalizer(model: Any, logs: Any) -> None:
    """Before the first update, or the statistics would know one observation, and jump as soon as acting begins."""
    normalizer, parts, size = model._vec_normalize_env, model._parts, logs.size()
    if normalizer and normalizer.training and not parts.has_policy_from_logs():
        some = take(logs.observations, (np.arange(0, size, max(size // _STATISTICS_SAMPLE, 1)), 0))
        normalization.absorb(normalizer, some, logs.rewards, logs.dones)
        if model._last_obs is not None:
            model._last_obs = normalizer.normalize_obs(model._raw_observations())


def learn(model: Any, n_updates: int, callback: MaybeCallback, log_interval: int | None, *options: Any) -> None:
    parts, logs = model._parts, getattr(model.replay_buffer, "demonstrations", None)
    if logs is None:
        raise ValueError("`learn_offline` needs `demonstrations`. They are not saved, so pass them when loading too.")
    if model._normalization is not None:
        raise ValueError("This model was trained on normalised observations: pass `env=` when loading it")
    n_updates = checked("n_updates", n_updates, integer(0))
    log_interval = None if log_interval is None else checked("log_interval", log_interval, integer(1))

    def update() -> dict[str, Any]:
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model.train(gradient_steps=1, batch_size=model.batch_size)
        model.num_timesteps += 1
        return {"dones": np.zeros(1, bool), "rewards": np.zeros(1, np.float32), "infos": [{}]}

    def log(step: dict[str, Any]) -> None:
        if log_interval is not None and model.num_timesteps % log_interval == 0:
            model.dump_logs()

    parts.conservatism.is_offline = True
    if model.env is None:
        parts.stand_in = DummyVecEnv([partial(Absent, model.observation_space, model.action_space)])
    try:
        run = model._run(n_updates, callback, log_interval, *options, partial(_set_up, model, logs))
        with run as (callback, rounds):
            for _ in rounds:
                goes_on = parts.driver.rollout(callback, _ONE_STEP, 1, update, log).continue_training
                parts.driver.drop_rollout()
                if not goes_on:
                    break
            parts.update_log.record(model.logger, model.num_timesteps)
    finally:
        parts.conservatism.is_offline, parts.stand_in = False, None


class _ProgressBar(ProgressBarCallback):
    def _on_step(self) -> bool:
        self.pbar.update()  # SB3's counts a step for each environment.
        return True


def _set_up(
    model: Any, logs: Any, n_updates: int, callback: MaybeCallback, resets: bool, name: str, progress_bar: bool
) -> tuple[int, BaseCallback]:
    """What SB3's ``_setup_learn`` does, apart from resetting the environment."""
    parts = model._parts
    model._follow_settings()
    parts.driver.drop_rollout()
    model._last_obs = None  # Nothing watches the environment meanwhile, so the next `learn` starts new episodes.
    if resets:
        model.num_timesteps = 0
    if resets or model.ep_info_buffer is None:
        model.ep_info_buffer, model.ep_success_buffer = (deque(maxlen=model._stats_window_size) for _ in range(2))
    model.start_time, model._num_timesteps_at_start = time.time_ns(), model.num_timesteps
    model._total_timesteps = model.num_timesteps + n_updates
    if not model._custom_logger:
        model._logger = utils.configure_logger(model.verbose, model.tensorboard_log, name, resets)
    if getattr(model, "exploration_initial_eps", None) == 1:  # That would be a random warm-up by another name.
        model.exploration_initial_eps = max(model.exploration_final_eps, _EPSILON_AFTER_LOGS)
    parts.generators.start_run(not resets, is_seeded=model.seed is not None)
    parts.scaling.catch_up(model.replay_buffer)
    fit_normalizer(model, logs)
    parts.conservatism.measure(logs, model._vec_normalize_env)
    callback = model._init_callback(callback)
    return model._total_timesteps, model._init_callback([callback, _ProgressBar()]) if progress_bar else callback
