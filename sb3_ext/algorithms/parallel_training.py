"""Support for the zoo's ``ParallelTrainCallback``, which trains a copy of a SAC or TQC model in a second thread.

The callback makes its copy by saving the model and opening the file with SB3's ``SAC.load``, which cannot read our
files. It then gives the copy nothing but the replay buffer. Here the copy is opened by the model's own class, and is
also told what else the model has collected. At the end, the model gets the copy's last weights.
"""

import sys
from abc import ABC
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.envs.observations import select_rows
from sb3_ext.replay.any_buffer import oldest_first
from sb3_ext.replay.batch import Transition
from sb3_ext.utils.callback_tree import callbacks_in
from sb3_ext.utils.patching import replaced


@contextmanager
def adapting_parallel_callbacks(model: OffPolicy, callback: object) -> Iterator[None]:
    """Wrap the initialisation of a run's callbacks, to adapt each ``ParallelTrainCallback`` among them."""
    zoo: Any = sys.modules.get("rl_zoo3.callbacks")  # The zoo is optional. A program that uses it has imported it.
    found = []
    if zoo is not None:
        given = callback if isinstance(callback, list) else [callback]
        callbacks = callbacks_in(CallbackList([each for each in given if isinstance(each, BaseCallback)]))
        found = [each for each in callbacks if isinstance(each, zoo.ParallelTrainCallback)]
    if not found:
        yield
        return
    _check_supported(model)

    # The callback checks `isinstance(model, SAC)`, and then calls `SAC.load`. This class stands in for that name.
    class Loader(ABC):  # noqa: B024  It is an ABC only so that the model can count as its instance.
        load = staticmethod(partial(_load_learner, model))

    Loader.register(type(model))
    with replaced(zoo, SAC=Loader):
        yield
    for each in found:
        each.train = partial(_start_training, each)
        each._on_training_end = partial(_finish_training, each)


def _check_supported(model: OffPolicy) -> None:
    """Raise for the settings that the callback would silently break."""
    trainer = model._trainer
    if trainer.settings.prioritized:
        raise ValueError(
            "`prioritized` does not work with ParallelTrainCallback, which trains on a copy of the replay buffer and "
            "then drops that copy's priorities. Pass `prioritized=False`."
        )
    if trainer.imitation.pretrained_steps < trainer.settings.pretrain_steps:
        raise ValueError(
            "ParallelTrainCallback would skip the `pretrain_steps`. First call `learn(0)` without it, to take them."
        )


def _load_learner(model: OffPolicy, file: IO[bytes] | str) -> OffPolicy:
    """Load the copy that will train. It shares the model's environment for its statistics, and never steps it."""
    learner = type(model).load(
        file,
        model.env,
        model.device,
        force_reset=False,
        allow_pickle=True,  # This process has just written the file.
        expert=model._trainer.settings.expert,
    )
    learner._trainer.observation_scaling.catch_up(model.replay_buffer)
    return learner


def _start_training(callback: Any) -> None:
    """Bring the copy's schedules and ``auto_scale`` up to date, and then call the callback's own ``train``."""
    model = callback.model
    learner = callback._model
    if learner.auto_scale:
        n_new_rows = (model.num_timesteps - learner.num_timesteps) // model.n_envs
        _add_to_statistics(learner, n_new_rows)
    learner.num_timesteps = model.num_timesteps
    learner._total_timesteps = model._total_timesteps
    learner._current_progress_remaining = model._current_progress_remaining
    type(callback).train(callback)


def _finish_training(callback: Any) -> None:
    """Call the callback's own ``_on_training_end``, and then give the model the copy's last weights.

    The callback waits for the last round of updates, but drops its result. The first round also compiles kernels, so in
    a short run it may be the only one.
    """
    type(callback)._on_training_end(callback)
    callback.model.set_parameters(callback._model.get_parameters())


def _add_to_statistics(learner: OffPolicy, n_rows: int) -> None:
    """Add the newest rows of the copy's buffer to its ``auto_scale`` statistics, as collecting them would have."""
    buffer = learner.replay_buffer
    rows = oldest_first(buffer)[0]
    envs = np.arange(buffer.n_envs)
    gaps = getattr(buffer, "gaps", None)  # Which entries are autoreset steps. SB3's buffers have none.
    for row in rows[max(len(rows) - n_rows, 0) :]:
        observations = select_rows(buffer.observations, (np.full_like(envs, row), envs))  # type: ignore[arg-type]
        infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in buffer.timeouts[row]]
        # The statistics do not read the next observations.
        step = Transition(
            observations, observations, buffer.actions[row], buffer.rewards[row], buffer.dones[row], infos
        )
        learner._trainer.observation_scaling.add_step(step, gaps=None if gaps is None else gaps[row])
