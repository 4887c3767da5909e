"""An optimiser's step: compiled for the usual ones, on their own state, so that torch can take the next one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch.optim import optimizer as torch_optimizer

from sb3_ext.fused.guards import Guard
from sb3_ext.fused.kernels import optimizers
from sb3_ext.fused.kernels.rows import Kernel
from sb3_ext.fused.kernels.tables import Entry, Table

Group = dict[str, Any]
_HOOKS = ("pre_hooks", "post_hooks")
_VARIANTS = ("amsgrad", "maximize", "differentiable", "centered", "momentum")
# The kernels treat a gradient below 1e-17 as 0, which would show beside a smaller `eps` than this.
_LEAST_EPS = 1e-12


class _Method(NamedTuple):
    kernel: Kernel
    moments: tuple[str, ...]
    settings: Callable[[Group], tuple[float, ...]]


_ADAM = _Method(
    optimizers.adam,
    ("exp_avg", "exp_avg_sq"),
    lambda group: (group["lr"], group["eps"], group["weight_decay"], *group["betas"], group["decoupled_weight_decay"]),
)
_RMSPROP = _Method(
    optimizers.rmsprop,
    ("square_avg",),
    lambda group: (group["lr"], group["eps"], group["weight_decay"], group["alpha"]),
)
_METHODS: dict[type, _Method] = {th.optim.Adam: _ADAM, th.optim.AdamW: _ADAM, th.optim.RMSprop: _RMSPROP}


def parameters_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_hooks(optimizer: th.optim.Optimizer) -> bool:
    own = [getattr(optimizer, f"_optimizer_step_{name}") for name in _HOOKS]
    return any(own) or any(getattr(torch_optimizer, f"_global_optimizer_{name}") for name in _HOOKS)


def _is_plain(tensor: object, shape: tuple[int, ...]) -> bool:
    """Whether a kernel can take this as a contiguous float32 tensor of that shape."""
    if not isinstance(tensor, th.Tensor) or tensor.shape != shape:
        return False
    return tensor.is_cpu and tensor.dtype == th.float32 and tensor.is_contiguous()


def step_in_torch(optimizer: th.optim.Optimizer, grads: dict[th.Tensor, th.Tensor], max_norm: float | None) -> None:
    for parameter in parameters_of(optimizer):
        parameter.grad = grads.get(parameter)
    if max_norm is not None:
        th.nn.utils.clip_grad_norm_(list(grads), max_norm)
    optimizer.step()


def use_fused_step(optimizer: th.optim.Optimizer) -> None:
    """Switch Adam to torch's one-kernel step where that exists, unless the user has chosen an implementation."""
    is_chosen = any(optimizer.defaults.get(name) is not None for name in ("fused", "foreach"))
    for group in optimizer.param_groups if _METHODS.get(type(optimizer)) is _ADAM and not is_chosen else ():
        # Set either way: a loaded group may come from another device.
        fits = all(p.device.type in ("cpu", "cuda") and p.is_contiguous() for p in group["params"])
        group["fused"] = (fits and not group["differentiable"]) or None
        for parameter in group["params"]:
            if group["fused"] and (state := optimizer.state.get(parameter)):
                state["step"] = state["step"].to(parameter.device)


class OptimizerStep:
    """Clips gradients that are always in the same tensors, and steps by them. It is valid while ``guard`` holds."""

    def __init__(self, optimizer: th.optim.Optimizer, grads: dict[th.Tensor, th.Tensor]):
        self.optimizer, self.grads, self._method = optimizer, grads, _METHODS.get(type(optimizer))
        self.state = optimizer.state  # `load_state_dict` replaces it.
        self._norm = np.zeros(1)
        self._groups = [(group, np.zeros(6)) for group in optimizer.param_groups]
        self._first = next(iter(grads.items()), None)
        self._table = self._compiled() if self._fits() else None
        self._values: list[tuple[float, ...]] = []

        self.guard = guard = Guard(partial(_has_hooks, optimizer))
        guard.size(vars(optimizer))  # A scheduler adds a `step` of its own.
        for name in ("state", "param_groups"):
            guard.entry(vars(optimizer), name)
        for group in optimizer.param_groups:
            for name in group.keys() & _VARIANTS:
                guard.entry(group, name)
        if self._table is not None:  # By position, since hashing a tensor is slow.
            guard.result(lambda: list(map(id, optimizer.state.values())))
        for parameter in grads if self._table else ():
            guard.entries(optimizer.state[parameter])
        guard.seal()

    def _fits(self) -> bool:
        optimizer = self.optimizer
        if self._method is None or _has_hooks(optimizer) or "step" in vars(optimizer):
            return False
        for group in optimizer.param_groups:
            if group["eps"] < _LEAST_EPS or any(group.get(name) for name in _VARIANTS):
                return False
        for parameter, grad in self.grads.items():
            state = optimizer.state.get(parameter)
            # A loaded state may be that of another network, since torch does not check its shapes.
            moments = [state.get(name) for name in self._method.moments] if state else []
            if not all(_is_plain(tensor, parameter.shape) for tensor in (parameter, grad, *moments)):
                return False
            if state and not _is_plain(state.get("step"), ()):
                return False
        return True

    def _compiled(self) -> Table:
        assert self._method is not None
        sizes = [entry for grad in self.grads.values() for entry in (grad, grad.numel())]
        rows: list[tuple[Kernel, list[Entry]]] = [
            (optimizers.clip, [th.from_numpy(self._norm), len(self.grads), *sizes])
        ]
        for group, settings in self._groups:
            settings_tensor = th.from_numpy(settings)
            for parameter in filter(self.grads.__contains__, group["params"]):
                if not (state := self.optimizer.state[parameter]):
                    state["step"] = th.zeros((), dtype=th.float32)
                    state.update({name: th.zeros_like(parameter) for name in self._method.moments})
                row = [parameter, self.grads[parameter], parameter.numel(), settings_tensor]
                rows.append((self._method.kernel, row + [state[name] for name in ("step", *self._method.moments)]))
        return Table(rows)

    def take(self, max_norm: float | None) -> None:
        if self._table is None or self._method is None:
            return step_in_torch(self.optimizer, self.grads, max_norm)
        if self._first is not None and self._first[0].grad is not self._first[1]:  # For callbacks that look.
            for parameter in parameters_of(self.optimizer):
                parameter.grad = self.grads.get(parameter)
        if (values := [self._method.settings(group) for group, _ in self._groups]) != self._values:
            for (_, settings), own in zip(self._groups, values, strict=True):
                settings[: len(own)] = own
            self._values = [tuple(map(float, own)) for own in values]  # A rate may be a tensor that changes in place.
        self._norm[0] = math.inf if max_norm is None else max_norm
        self._table.run()
