"""Whether the fused path computes what torch would: when it starts, and still."""

from functools import partial
from itertools import chain
from operator import is_not
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer
from torch.utils.hooks import RemovableHandle

from sb3_ext.fused.heads import FUSED_HEADS
from sb3_ext.fused.mlp import layers_of
from sb3_ext.fused.network import mlps_of
from sb3_ext.learners.base import Trained
from sb3_ext.policies import continuous, discrete
from sb3_ext.policies.layers import NoisyLinear
from sb3_ext.policies.scale import Scale

_KNOWN_MODULES = {
    *(nn.Sequential, nn.Linear, NoisyLinear, nn.LayerNorm, nn.ReLU, nn.Tanh),
    *(nn.Flatten, nn.ModuleDict, FlattenExtractor, CombinedExtractor, Scale),
    *(discrete.DQNPolicy, discrete.DQNCnnPolicy, discrete.DQNMultiInputPolicy, discrete.QNetwork),
    *(discrete.QRDQNPolicy, discrete.QRDQNCnnPolicy, discrete.QRDQNMultiInputPolicy, discrete.QuantileNetwork),
    *(continuous.DDPGPolicy, continuous.DDPGCnnPolicy, continuous.DDPGMultiInputPolicy),
    *(continuous.NAFPolicy, continuous.NAFCnnPolicy, continuous.NAFMultiInputPolicy),
    *(continuous.Actor, continuous.Critic, continuous.QuadraticNetwork),
}
# Given only where nothing else is in the way.
NOT_ON_THE_CPU = "the weights are not on the CPU"
_METHODS = {"forward", "predict", "_predict", "extract_features", "obs_to_tensor"}
_is_given = partial(is_not, None)
_MODULE_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_OPTIMIZER_HOOKS = ("pre_hooks", "post_hooks")
_ADAM_VARIANTS = ("amsgrad", "maximize", "decoupled_weight_decay", "differentiable")


def _module_hooks(modules: list[nn.Module]) -> list[dict]:
    own = [getattr(module, f"_{name}") for module in modules for name in _MODULE_HOOKS]
    return own + [getattr(torch_module, f"_global_{name}") for name in _MODULE_HOOKS]


def _optimizer_hooks(trained: list[Trained]) -> list[dict]:
    own = [getattr(optimizer, f"_optimizer_step_{name}") for *_, optimizer in trained for name in _OPTIMIZER_HOOKS]
    return own + [getattr(torch_optimizer, f"_global_optimizer_{name}") for name in _OPTIMIZER_HOOKS]


def obstacle(policy: nn.Module, trained: list[Trained], head: Any) -> str | None:
    """Why this policy, with these networks and their optimisers, needs the torch path; None if it does not."""
    if reason := module_obstacle(policy, [network for network, *_ in trained], head):
        return reason
    if any(_optimizer_hooks(trained)):
        return "an optimiser has hooks"
    for network, _, optimizer in trained:
        if reason := _optimizer_obstacle(list(network.parameters()), optimizer):
            return reason
    return None if is_on_the_cpu(policy) else NOT_ON_THE_CPU


def is_on_the_cpu(policy: nn.Module) -> bool:
    return all(parameter.is_cpu for parameter in policy.parameters())


def module_obstacle(policy: nn.Module, networks: list[nn.Module], head: Any) -> str | None:
    if head is not None and type(head) not in FUSED_HEADS:
        return f"it has no kernels for the head {type(head).__name__}"
    for module in policy.modules():
        if type(module) not in _KNOWN_MODULES or not _METHODS.isdisjoint(vars(module)):
            return f"it has no kernels for the module {type(module).__name__}"
    if any(_module_hooks(list(policy.modules()))):
        return "a module has hooks"
    try:
        for network in networks:
            for mlp in mlps_of(network):
                layers_of(mlp)
    except ValueError as error:
        return str(error)
    if any(parameter.dtype != th.float32 for parameter in policy.parameters()):
        return "the weights are not float32"
    return None


def _optimizer_obstacle(parameters: list[nn.Parameter], optimizer: th.optim.Optimizer) -> str | None:
    if type(optimizer) is not th.optim.Adam or "step" in vars(optimizer):
        return f"the optimiser ({type(optimizer).__name__}) is not a plain Adam"
    groups = optimizer.param_groups
    if len(groups) > 1 or list(map(id, groups[0]["params"])) != list(map(id, parameters)):
        return "the optimiser does not hold exactly the network's parameters, in one group"
    for name in _ADAM_VARIANTS:
        if groups[0].get(name):
            return f"Adam has `{name}` on"
    if not all(parameter.requires_grad for parameter in parameters):
        return "some parameters are frozen"
    if any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters):
        return "a parameter has hooks"
    if len({float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters}) > 1:
        return "the parameters have had different numbers of Adam steps"
    return None


class ModuleWatch:
    """Notices, in a few microseconds, that a network is no longer as it was, or no longer in the policy ``around``."""

    def __init__(self, network: nn.Module, around: nn.Module):
        modules = [around, *network.modules()]
        self._children = [module._modules for module in modules if module._modules]
        self._children_then = [dict(table) for table in self._children]
        self._parameters = [module._parameters.values() for module in modules if module._parameters]
        self._tables = list(map(vars, modules))  # A method that is replaced on an instance adds an entry.
        self._hooks = _module_hooks(modules)
        self._had_hooks, self._next_hook = any(self._hooks), RemovableHandle.next_id
        self._then = self._fingerprint()

    def _fingerprint(self) -> list[int]:
        weights: Any = filter(_is_given, chain.from_iterable(self._parameters))
        return [*map(th.Tensor.data_ptr, weights), *map(len, self._tables)]

    def unchanged(self) -> bool:
        if self._had_hooks or self._next_hook != RemovableHandle.next_id:  # Torch counts the hooks that it registers.
            if any(self._hooks) != self._had_hooks:
                return False
            self._next_hook = RemovableHandle.next_id
        return self._children == self._children_then and self._fingerprint() == self._then


class Watch:
    """The same for all that an update relies on. ``acting`` is the part of it that choosing an action does."""

    def __init__(self, policy: nn.Module, trained: list[Trained]):
        self.policy, self.trained = policy, trained
        self.acting, self._modules = ModuleWatch(trained[0].online, policy), ModuleWatch(policy, policy)
        self._weights = [parameter for network, *_ in trained for parameter in network.parameters()]
        self._hooks = _optimizer_hooks(trained)
        self._optimizers = [optimizer for *_, optimizer in trained]
        # Holding these keeps their addresses from being reused by their replacements.
        self._held = [([o.state, *o.state.values()], o.param_groups[0]) for o in self._optimizers]
        self._then = self._fingerprint()

    def _fingerprint(self) -> list[Any]:
        marks: list[Any] = [th.get_num_threads(), any(self._hooks)]  # The products are chosen for the first.
        marks += [p.requires_grad and not (p._backward_hooks or p._post_accumulate_grad_hooks) for p in self._weights]
        for optimizer in self._optimizers:
            states, groups = optimizer.state.values(), optimizer.param_groups
            marks += [*map(id, states), *map(len, states), id(optimizer.state), "step" in vars(optimizer)]
            marks += [*map(id, groups), *map(groups[0].get, _ADAM_VARIANTS)]
        return marks

    def unchanged(self, policy: nn.Module, trained: list[Trained]) -> bool:
        is_same = policy is self.policy and trained == self.trained
        return is_same and self._modules.unchanged() and self._fingerprint() == self._then
