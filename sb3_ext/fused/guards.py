"""Guards: checking that the Python values on which a recording depends are still the same.

A trace has no Python in it. Every attribute that the function read, every branch that it took and every weight's
address is built in. A ``Guard`` lists those values, and the engine asks it before a run. ``watching`` fills the list.

This module also finds the obstacles that show in a network without running it.
"""

from collections.abc import Callable, Collection, Iterable, KeysView, Mapping, Sized
from operator import attrgetter

import torch as th
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from sb3_ext.fused.identity import is_same
from sb3_ext.fused.kernels.sequence import can_follow_storages

NOT_ON_THE_CPU = "the weights are not on the CPU"
_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
# Looked up once, since a guard is checked at every `predict`.
_address_of = th.Tensor.data_ptr
_has_layout_of = th.Tensor.is_set_to
_requires_grad = attrgetter("requires_grad")


def _weights_of(modules: Iterable[nn.Module]) -> list[th.Tensor]:
    """List the modules' own parameters, without those of their children."""
    return [weight for module in modules for weight in module._parameters.values() if weight is not None]


def has_hooks(modules: Collection[nn.Module]) -> bool:
    """Whether torch would call a hook for any of these modules or their parameters."""
    for kind in _HOOK_KINDS:
        if getattr(torch_module, f"_global_{kind}") or any(getattr(module, f"_{kind}") for module in modules):
            return True
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in _weights_of(modules))


def obstacle_in(modules: Collection[nn.Module]) -> str | None:
    """Say why these modules must run on torch, as far as that shows without running them."""
    if not can_follow_storages():
        return "the kernels do not work with this build of torch"
    if has_hooks(modules):
        return "a module or a parameter has hooks"
    for module in modules:
        if isinstance(module, th.jit.ScriptModule) or module._compiled_call_impl or "_orig_mod" in module._modules:
            return f"the module {type(module).__name__} is compiled by torch"
    if not all(weight.is_cpu for weight in _weights_of(modules)):
        return NOT_ON_THE_CPU
    return None


class Guard:
    """A list of conditions that can be checked in a few microseconds.

    Add conditions with the ``expect_`` methods, and tensors to ``tensors`` and ``trained``. Then call ``seal`` once,
    and ``holds`` whenever you need to know that nothing has changed.

    :param has_hooks: Says whether the modules or the optimiser in question have hooks. The answer must stay the same.
    """

    def __init__(self, has_hooks: Callable[[], bool]):
        self.tensors: list[th.Tensor] = []  # Each must keep its address and its layout.
        self.trained: list[th.Tensor] = []  # Each must keep its `requires_grad`.
        self._has_hooks = has_hooks
        self._entries: list[tuple[dict[str, object], str, object]] = []
        self._absent_keys: list[tuple[KeysView[str], frozenset[str]]] = []
        self._results: list[tuple[Callable[[], object], object]] = []
        self._containers: list[Sized] = []

        # What `seal` notes.
        self._lengths: list[tuple[Sized, int]] = []
        self._addresses: list[int] = []
        self._were_trainable: list[bool] = []
        self._matrices: list[th.Tensor] = []
        self._matrix_aliases: list[th.Tensor] = []
        self._had_hooks = False
        self._next_hook_id = 0

    def expect_entry(self, mapping: dict[str, object], key: str) -> None:
        """Expect ``mapping[key]`` to stay what it is now."""
        value = mapping[key]
        self._entries.append((mapping, key, value))
        if isinstance(value, th.Tensor):
            self.tensors.append(value)

    def expect_entries(self, mapping: dict[str, object], keys: Iterable[str] | None = None) -> None:
        """Expect a dict to keep its length, and its values for these keys. The default is all its keys."""
        self.expect_length(mapping)
        if keys is None:
            keys = mapping
        for key in keys:
            self.expect_entry(mapping, key)

    def expect_absent(self, mapping: Mapping[str, object], keys: Iterable[str]) -> None:
        """Expect those of the keys that are missing to stay so. A new one could hide a default or a class attribute."""
        missing = frozenset(keys).difference(mapping)
        if not missing:
            return
        if mapping:
            self._absent_keys.append((mapping.keys(), missing))
        else:  # Most of a torch module's dicts are empty, and it is quicker to check that they stay so.
            self.expect_length(mapping)

    def expect_length(self, container: Sized) -> None:
        """Expect a container to keep the length that it has when the guard is sealed."""
        self._containers.append(container)

    def expect_result(self, function: Callable[[], object]) -> None:
        """Expect a function to keep returning a value equal to the one that it returns now."""
        self._results.append((function, function()))

    def include(self, other: "Guard") -> None:
        """Expect all that another guard expects so far."""
        self.tensors += other.tensors
        self._entries += other._entries
        self._absent_keys += other._absent_keys
        self._results += other._results
        self._containers += other._containers

    def expire(self) -> None:
        """Make the guard fail from now on."""
        self.expect_result(object)  # No two new objects are equal.

    def seal(self) -> None:
        """Note the present lengths, addresses, layouts and hooks, and drop the conditions that are listed twice."""
        entries = {(id(mapping), key, id(value)): (mapping, key, value) for mapping, key, value in self._entries}
        self._entries = list(entries.values())
        containers = {id(container): container for container in self._containers}
        self._lengths = [(container, len(container)) for container in containers.values()]
        self.tensors = list(dict.fromkeys(self.tensors))
        self._addresses = list(map(_address_of, self.tensors))
        self._were_trainable = list(map(_requires_grad, self.trained))
        self._had_hooks = self._has_hooks()
        self._next_hook_id = RemovableHandle.next_id

        # After `weight.data = weight.data.T` the address is the same, so the layout is compared with an alias's.
        plain = [tensor for tensor in self.tensors if type(tensor) in (th.Tensor, nn.Parameter)]
        self._matrices = [tensor for tensor in plain if tensor.is_cpu and tensor.ndim > 1]
        self._matrix_aliases = [matrix.detach() for matrix in self._matrices]

    def values_hold(self) -> bool:
        """Check the conditions on Python values alone. Unlike ``holds``, this works before the guard is sealed."""
        # A hot path. Plain loops were measured to be at least as quick as `all` over a generator or a `map`.
        try:
            for mapping, key, value in self._entries:
                if mapping[key] is not value and not is_same(mapping[key], value):
                    return False
        except KeyError:
            return False
        for container, length in self._lengths:
            if len(container) != length:
                return False
        for keys, absent in self._absent_keys:
            if not keys.isdisjoint(absent):
                return False
        for function, result in self._results:  # noqa: SIM110
            if function() != result:
                return False
        return True

    def holds(self) -> bool:
        """Check all the conditions."""
        # Looking for hooks is slow. Torch counts the hooks that it registers, so mostly that count is enough.
        if self._had_hooks or self._next_hook_id != RemovableHandle.next_id:
            if self._has_hooks() != self._had_hooks:
                return False
            self._next_hook_id = RemovableHandle.next_id
        if not self.values_hold():
            return False
        if [*map(_address_of, self.tensors)] != self._addresses:
            return False
        if self.trained and [*map(_requires_grad, self.trained)] != self._were_trainable:
            return False
        return all(map(_has_layout_of, self._matrices, self._matrix_aliases))
