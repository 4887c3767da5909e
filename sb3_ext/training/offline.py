"""Training from logs alone, for ``learn_offline``. The logs are the model's ``demonstrations``.

The functions here work on an ordinary off-policy trainer. They build a model without an environment, run updates
with no steps between them, and fit the model to an environment that it is given later.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import utils
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.datasets.demonstrations import spaces_from_demonstrations
from sb3_ext.training.off_policy import OffPolicyTrainer

_ONE_STEP = TrainFreq(1, TrainFrequencyUnit.STEP)


# ---- A model without an environment


class AbsentEnv(gym.Env):
    """Has spaces but cannot be played. It stands where SB3 expects an environment: in constructors and callbacks."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise, as ``step`` does too."""
        raise ValueError("The model has no environment to play. Evaluate on one of its own, or call `set_env`.")

    step = reset


def absent_env(
    demonstrations: object, observation_space: spaces.Space | None, action_space: spaces.Space | None
) -> tuple[AbsentEnv, bool]:
    """Build the stand-in for ``env=None``. A space that is not given is taken from the demonstrations.

    :return: The stand-in, and whether its observation space had to be inferred from the logged values.
    """
    if demonstrations is None:
        raise ValueError("`env` must be an environment or the id of one. It can be None only with `demonstrations`.")
    given = {"observation_space": observation_space, "action_space": action_space}
    for name, space in given.items():
        if space is not None and not isinstance(space, spaces.Space):
            raise ValueError(f"`{name}` must be a Gymnasium space, not {space!r:.200}")
    observation_space, action_space, is_inferred = spaces_from_demonstrations(
        demonstrations, observation_space, action_space
    )
    return AbsentEnv(observation_space, action_space), is_inferred


# ---- Giving it an environment later


class _Relabelled(VecEnvWrapper):
    """Declares another observation space, and passes the observations on unchanged."""

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


def fit_to_env(trainer: OffPolicyTrainer, env: VecEnv) -> VecEnv:
    """Fit a trainer that was built with ``env=None`` to an environment, and return the environment to use.

    An inferred observation space gives way to the environment's, if the networks would read both alike. Otherwise the
    environment is wrapped to declare the inferred space, which the networks were trained on.
    """
    space = trainer.observation_space
    env_space = env.observation_space
    if trainer.is_space_inferred and get_obs_shape(env_space) == get_obs_shape(space):
        pairs = zip(_subspaces(space), _subspaces(env_space), strict=True)
        if not all(_is_read_alike(inferred, actual) for inferred, actual in pairs):
            env = _Relabelled(env, observation_space=space)
        elif isinstance(space, spaces.Dict):  # Keep the order of the keys, in which the networks read them.
            space = spaces.Dict([(key, env_space[key]) for key in space])  # type: ignore[index]
        else:
            space = env_space
    utils.check_for_correct_spaces(env, space, trainer.action_space)
    if not isinstance(env, _Relabelled):
        trainer.is_space_inferred = None

    # A replay buffer without steps is built anew, for this space and this number of environments.
    old_buffer = trainer.built_buffer
    if old_buffer is None or not old_buffer.size():
        trainer.observation_space = space
        trainer.n_envs = env.num_envs
        trainer.memory.set_up(trainer.settings.memory, space, trainer.actions)
        vars(trainer).pop("buffer", None)
        if old_buffer is not None and trainer.settings.demonstrations is None:  # Only the old buffer has them.
            trainer.add_demonstrations(trainer.buffer, getattr(old_buffer, "demonstrations", None))
    return env


def _subspaces(space: spaces.Space) -> list[spaces.Space]:
    """List a ``Dict``'s spaces by their sorted keys, or any other space alone."""
    if isinstance(space, spaces.Dict):
        return [space[key] for key in sorted(space.keys())]
    return [space]


def _is_read_alike(inferred: spaces.Space, actual: spaces.Space) -> bool:
    """Return whether the networks and the buffer would treat an observation the same in both spaces.

    Networks encode discrete observations and grids in their own ways, and an integer type would round the logs.
    """
    is_plain_floats = isinstance(actual, spaces.Box) and len(actual.shape) < 3 and actual.dtype.kind == "f"
    return is_plain_floats or actual == inferred


# ---- A run on the logs


@contextmanager
def only_logs(trainer: OffPolicyTrainer) -> Iterator[None]:
    """Enclose a run in which updates sample the demonstrations alone."""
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
        trainer.conservatism.is_offline = False
        trainer.stand_in = None


def start_run(trainer: OffPolicyTrainer, n_updates: int, resets: bool) -> None:
    """Set the counters for ``n_updates``, each of which counts as a step, and take the statistics of the logs.

    :param resets: SB3's ``reset_num_timesteps``.
    """
    logs = trainer.demonstrations
    assert logs is not None
    trainer.driver.drop_rollout()
    # Nothing watches the environment during this run, so the next `learn` must reset it.
    trainer.observations = None  # type: ignore[assignment]
    if resets:
        trainer.num_timesteps = 0
    trainer.total_timesteps = trainer.num_timesteps + n_updates
    trainer.generators.start_run(not resets, is_seeded=trainer.settings.seed is not None)
    trainer.observation_scaling.catch_up(trainer.buffer)
    trainer.fit_normalizer(logs)
    trainer.conservatism.measure(logs, trainer.normalization.vec_normalize)


def learn(
    trainer: OffPolicyTrainer,
    callback: BaseCallback,
    rounds: Iterator[int],
    train: Callable[[], None],
    log_interval: int | None,
    dump_logs: Callable[[], None],
) -> bool:
    """Call ``train`` once in each round. Callbacks see each call as a rollout of one step, without reward.

    :param log_interval: The number of updates between calls to ``dump_logs``, or None for no calls.
    :return: Whether the run reached its end, and no callback stopped it.
    """

    def update() -> int:
        train()
        trainer.num_timesteps += 1
        trainer.conservatism.updates_since_trial += 1
        return trainer.num_timesteps

    def as_locals(step: int) -> dict[str, object]:
        return {"dones": np.zeros(1, bool), "rewards": np.zeros(1, np.float32), "infos": [{}]}

    def log_if_due(step: int) -> None:
        if log_interval is not None and step % log_interval == 0:
            dump_logs()

    is_complete = True
    for _ in rounds:
        rollout = trainer.driver.rollout(callback, _ONE_STEP, 1, update, as_locals, log_if_due)
        trainer.driver.drop_rollout()
        if not rollout.continue_training:
            is_complete = False
            break
    trainer.record_logs()
    return is_complete


class UpdatesBar(ProgressBarCallback):
    """A progress bar that counts updates. SB3's would count a step for each environment."""

    def _on_step(self) -> bool:
        self.pbar.update()
        return True
