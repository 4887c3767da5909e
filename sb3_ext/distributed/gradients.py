"""A3C's two sides: workers that send gradients, and the learner that applies them."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ext.algorithms.interrupts import DeferredInterrupt
from sb3_ext.distributed import cluster, environments, workers

# What callbacks find in `locals` at each step. Observations stay in the worker.
_SHOWN = ("actions", "rewards", "dones", "infos")


class Rollout(NamedTuple):
    gradient: np.ndarray
    # Batch normalisation's statistics, which move only where the data is.
    buffers: np.ndarray
    steps: list[dict[str, Any]]
    logged: dict[str, Any]


class _Recorder(BaseCallback):
    def _on_rollout_start(self) -> None:
        self.steps: list[dict[str, Any]] = []

    def _on_step(self) -> bool:
        # Copies, since SB3 goes on to add a time limit's bootstrap to the rewards.
        self.steps.append({name: self.locals[name].copy() for name in _SHOWN})
        return True


class _KeepGradient(th.optim.Optimizer):
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Leave the step to the learner."""


class GradientWorker(workers.Worker):
    """Runs one iteration of A2C for each request, short of the optimiser's step."""

    def start(self) -> None:
        model = self.model
        if model.exploration_eps is not None:
            model.exploration_eps = float(model._epsilon_per_env()[self.index])
        model.n_workers = 1
        model.policy.optimizer = _KeepGradient(model.policy.parameters(), {"lr": 0.0})
        _, self.callback = model._setup_learn(1, _Recorder())

    def work(self, weights: np.ndarray) -> Rollout:
        model, policy = self.model, self.model.policy
        workers.assign(workers.weights_of(policy), weights)
        model.collect_rollouts(model.env, self.callback, model.rollout_buffer, model.n_steps)
        model.train()
        gradient = workers.flatten(th.zeros_like(p) if p.grad is None else p.grad for p in policy.parameters())
        logged = {name: float(value) for name, value in model.logger.name_to_value.items()}
        return Rollout(gradient, workers.flatten(policy.buffers()), self.callback.steps, logged)


def learn(
    model: Any,
    make_env: environments.EnvFactory,
    total_timesteps: int,
    callback: MaybeCallback,
    log_interval: int | None,
    tb_log_name: str,
    reset_num_timesteps: bool,
    progress_bar: bool,
) -> None:
    cluster.import_ray()
    if model.env is None:
        model.set_env(make_env())
    environments.check_reproducible(model)
    make_vec_env = environments.vectorized(make_env, model)
    if model.exploration_eps is not None:
        model._epsilon_per_env()

    def request() -> tuple[np.ndarray]:
        return (workers.flatten(workers.weights_of(model.policy)),)

    with DeferredInterrupt() as interrupt:
        total_timesteps, callback = model._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        assert isinstance(callback, BaseCallback)
        callback.on_training_start({**locals(), "self": model}, globals())
        with workers.running(
            GradientWorker, model, make_vec_env, model.n_workers, model.ray_options, request, {}
        ) as pool:
            iteration = 0
            while model.num_timesteps < total_timesteps:
                worker, rollout = pool.next_result(interrupt)
                if not _report(model, callback, worker, rollout):
                    break
                _apply(model, rollout)
                pool.ask(worker)
                iteration += 1
                if log_interval is not None and iteration % log_interval == 0:
                    model.dump_logs(iteration)
        callback.on_training_end()


def _report(model: Any, callback: BaseCallback, worker: int, rollout: Rollout) -> bool:
    """Count a rollout's steps and show them to the callback. False if that stops training."""
    callback.on_rollout_start()
    for step in rollout.steps:
        model.num_timesteps += 1
        model._update_info_buffer(step["infos"], step["dones"])
        callback.update_locals({**step, "worker": worker})
        if not callback.on_step():
            return False
    callback.on_rollout_end()
    return True


def _apply(model: Any, rollout: Rollout) -> None:
    # The loss too, since clipping turns a gradient whose length overflows into zeros.
    if not (np.isfinite(rollout.gradient).all() and np.isfinite(rollout.logged.get("train/value_loss", 0.0))):
        raise FloatingPointError(
            f"Training diverged at step {model.num_timesteps}: the loss or its gradient is not finite. "
            "Lower `learning_rate`, or scale the rewards and observations."
        )
    policy, parameters = model.policy, list(model.policy.parameters())
    gradients = [th.empty_like(parameter) for parameter in parameters]
    workers.assign(gradients, rollout.gradient)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient if parameter.requires_grad else None
    if rollout.buffers.size:
        workers.assign(list(policy.buffers()), rollout.buffers)
    for name, value in rollout.logged.items():
        model.logger.record(name, value)
    model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
    model._update_learning_rate(policy.optimizer)
    policy.optimizer.step()
    model._n_updates += 1
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
