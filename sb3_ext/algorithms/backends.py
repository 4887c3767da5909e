"""Which backend a model runs on, and the torch side of what all algorithms ask of one."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update
from torch import nn

from sb3_ext._spaces import Observations, Random, map_observations
from sb3_ext.algorithms.base import Algorithm
from sb3_ext.exploration.param_noise import perturbed_parameters
from sb3_ext.fused import support
from sb3_ext.fused.learner import Learner
from sb3_ext.policies.layers import noise_on


class _Bound(nn.Module):
    """Lets ``functional_call`` swap a network's weights for the length of any function that uses the network."""

    def __init__(self, network: nn.Module):
        super().__init__()
        self.network = network

    def forward(self, function: Any, *arguments: Any) -> Any:
        return function(*arguments)


class Backends(Algorithm):
    """Runs on the fused learner while that computes what torch would, and on torch otherwise."""

    _learner_class: ClassVar[type[Learner]]
    backend: str
    max_grad_norm: float | None
    tau: float

    _fused: Learner | None = None
    _watch: support.Watch | None = None
    _watched_backend = ""
    _obstacle: str | None = None

    @abstractmethod
    def _networks(self) -> list[tuple[nn.Module, nn.Module, th.optim.Optimizer]]:
        """Each trained network with its target and its optimiser. The one that acts comes first."""

    @abstractmethod
    def _torch_outputs(self, observations: Any) -> th.Tensor:
        """The scores of discrete actions, or continuous actions in [-1, 1]."""

    @property
    def active_backend(self) -> str:
        """``"fused"`` or ``"torch"``: what computes the next update."""
        return "torch" if self._check_backend() is None else "fused"

    def _fused_obstacle(self, trained: support.Trained) -> str | None:
        return support.obstacle(self.policy, trained)

    def _check_backend(self) -> Learner | None:
        """The fused learner, rebuilt if anything it relies on has been replaced, or None for the torch path."""
        networks = self._networks()
        if (
            self._watch is not None
            and self.backend == self._watched_backend
            and self._watch.unchanged(self.policy, [optimizer for _, _, optimizer in networks])
        ):
            return self._fused
        self._fused = self._watch = None
        trained: support.Trained = [(network, optimizer) for network, _, optimizer in networks]
        obstacle = None if self.backend == "torch" else self._fused_obstacle(trained)
        if obstacle is not None and self.backend == "fused":
            raise ValueError(f"`backend='fused'` cannot be used: {obstacle}. Use `backend='auto'`.")
        if obstacle not in (None, self._obstacle) and self.verbose >= 1:
            print(f"Using the torch backend, not the fused one: {obstacle}.")
        self._obstacle = obstacle
        if obstacle is None and self.backend != "torch":
            self._fused = self._learner_class(self)
        else:
            for _, optimizer in trained:
                _use_fused_step(optimizer)
        self._watch, self._watched_backend = support.Watch(self.policy, trained), self.backend
        return self._fused

    def _compiles_losses(self) -> bool:
        """``backend="torch"`` is the plain reference; ``"auto"`` on the torch path still uses the loss kernels."""
        weight = next(self.policy.parameters())
        return self.backend != "torch" and weight.device.type == "cpu" and weight.dtype == th.float32

    def _to_tensors(self, observations: Observations) -> Any:
        device = self.policy.device
        return map_observations(lambda array: th.as_tensor(np.asarray(array), device=device), observations)

    def _prepare_to_inspect(self, observation: Observations) -> tuple[Any, bool]:
        """A user's observation as a batch of tensors, and whether it was a batch. Leaves the policy in eval mode."""
        self.policy.set_training_mode(False)
        return self.policy.obs_to_tensor(observation)

    def _policy_outputs(
        self, observations: Observations, perturbation: np.ndarray | None = None, rng: Random | None = None
    ) -> np.ndarray:
        """:meth:`_torch_outputs` on either backend, with perturbed weights or, given ``rng``, noisy layers on."""
        if self._fused is not None:
            return self._fused.policy_outputs(observations, perturbation, rng)
        if self.policy.training:
            self.policy.set_training_mode(False)
        network, tensors = self._networks()[0][0], self._to_tensors(observations)
        with th.no_grad(), noise_on(network, rng):
            if perturbation is None:
                return self._torch_outputs(tensors).cpu().numpy()
            bound = _Bound(network)
            weights = perturbed_parameters(bound, perturbation)
            return th.func.functional_call(bound, weights, (self._torch_outputs, tensors)).cpu().numpy()

    def _descend(self, optimizer: th.optim.Optimizer, loss: th.Tensor) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        optimizer.zero_grad()
        if parameters:  # Only these: an actor's loss would otherwise also compute the critic's gradients.
            loss.backward(inputs=parameters)
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(parameters, self.max_grad_norm, foreach=True)
        optimizer.step()

    def _update_targets(self) -> None:
        if self._fused is not None:
            self._fused.update_targets(self.tau)
            return
        for network, target, _ in self._networks():
            polyak_update(network.parameters(), target.parameters(), self.tau)
            if next(network.buffers(), None) is not None:
                source, copy = (get_parameters_by_name(module, ["running_"]) for module in (network, target))
                polyak_update(source, copy, 1.0)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused", "_watch", "_watched_backend", "_obstacle"]

    def __getstate__(self) -> dict[str, Any]:
        # A copy's arrays would no longer share memory with its parameters, so it builds its own.
        return {**vars(self), "_fused": None, "_watch": None}


def _use_fused_step(optimizer: th.optim.Optimizer) -> None:
    """Switch Adam to torch's one-kernel step where that exists, unless the user has chosen an implementation."""
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or any(
        optimizer.defaults.get(name) is not None for name in ("fused", "foreach")
    ):
        return
    for group in optimizer.param_groups:
        # Set either way: a loaded group may come from another device.
        fits = all(p.device.type in ("cpu", "cuda") and p.is_contiguous() for p in group["params"])
        group["fused"] = (fits and not group["differentiable"]) or None
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            if state and group["fused"]:
                state["step"] = state["step"].to(parameter.device)
