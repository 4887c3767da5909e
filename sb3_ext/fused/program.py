"""Turning a trace into a program that can run. This is a small compiler, and ``Program.__init__`` lists its passes."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, TypeVar, cast

import torch as th

from sb3_ext.fused.instructions import Instruction
from sb3_ext.fused.kernels.base import FLOAT_BYTES, Kernel
from sb3_ext.fused.kernels.sequence import KernelSequence, Location
from sb3_ext.fused.lowering import APPLIES_RELU, SHAPE_ONLY_OPERATORS, lower_calls
from sb3_ext.fused.tracing import Call, Storage, View
from sb3_ext.fused.views import is_contiguous, new_view, numel

Nested = TypeVar("Nested")
aten = th.ops.aten
# The kernels of these operators can apply a ReLU as they write their result.
_CAN_APPLY_RELU = (aten.addmm.default, aten.native_batch_norm.default, aten.convolution.default)


class Program:
    """Repeats a trace, on whatever its inputs and weights hold at that time.

    To run it, call each of its ``steps`` in turn. The results are then in the tensors ``outputs``, until the next run.
    ``n_bytes`` is the RAM that it holds.

    :param calls: The trace.
    :param outputs: The results that are wanted.
    """

    def __init__(self, calls: list[Call], outputs: list[View]):
        mutated = {storage for call in calls for storage in call.mutates}
        computed = {storage for call in calls for storage in call.writes if storage.is_intermediate}

        calls, replacements = _remove_constant_and_repeated_calls(calls, mutated)
        outputs, output_copies = _separate_outputs(_replace_storages(outputs, replacements))
        output_storages = {view.storage for view in outputs}
        calls = _remove_unused_calls(calls + output_copies, output_storages)
        calls = _merge_relus(calls, output_storages, mutated)
        self.instructions = lower_calls(calls, mutated)
        self.n_bytes = _allocate(self.instructions, output_storages) + _bytes_of_constants(computed, self.instructions)

        self.outputs = [_as_tensor(view) for view in outputs]
        self.steps = _group_into_steps(self.instructions)


def _map_views(function: Callable[[View], object], value: Any) -> Any:
    """Apply a function to each view in nested tuples, lists and dicts."""
    if type(value) is View:
        return function(value)
    if type(value) is dict:
        return {name: _map_views(function, item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_map_views(function, item) for item in value])
    return value


def _replace_storages(value: Nested, replacements: dict[Storage, Storage]) -> Nested:
    """Point each view in a nested value to the storage that replaces its own, if there is one."""
    return _map_views(lambda view: view._replace(storage=replacements.get(view.storage, view.storage)), value)


def _remove_constant_and_repeated_calls(
    calls: list[Call], mutated: set[Storage]
) -> tuple[list[Call], dict[Storage, Storage]]:
    """Fold constants, and eliminate common subexpressions.

    A call that reads only constants is dropped, and its result keeps the value that it got during tracing. A call that
    repeats an earlier one is dropped too, and the earlier result takes the place of its own.

    :return: The remaining calls, and for each result of a repeated call the storage that replaces it.
    """
    remaining: list[Call] = []
    replacements: dict[Storage, Storage] = {}
    constants: set[Storage] = set()
    first_calls: dict[tuple[object, ...], Call] = {}
    for call in calls:
        if not replacements.keys().isdisjoint(call.reads):
            call = call._replace(
                args=_replace_storages(call.args, replacements),
                kwargs=_replace_storages(call.kwargs, replacements),
                reads=[replacements.get(storage, storage) for storage in call.reads],
            )
        if call.name in SHAPE_ONLY_OPERATORS:
            call = call._replace(reads=[])
        writes = call.writes

        # The contents of a mutated storage depend on when it is read, so a call that touches one must stay.
        if call.is_random or not mutated.isdisjoint(writes) or not mutated.isdisjoint(call.reads):
            remaining.append(call)
        elif constants.issuperset(call.reads):
            constants.update(writes)
            for storage in writes:
                storage.is_intermediate = False
        else:
            result_layouts = tuple([None if view is None else view.layout for view in call.results])
            key = (call.operator, call.args, tuple(call.kwargs.items()), result_layouts)
            first_call = first_calls.setdefault(key, call)
            if first_call is call:
                remaining.append(call)
            else:
                replacements.update(zip(writes, first_call.writes, strict=True))
    return remaining, replacements


def _separate_outputs(outputs: list[View]) -> tuple[list[View], list[Call]]:
    """Give each output a storage of its own, since the caller may write into it, as gradient clipping does.

    :return: The new outputs, and the calls that copy an input, a constant or an earlier output into one of them.
    """
    separate: list[View] = []
    copies: list[Call] = []
    taken: set[Storage] = set()
    for view in outputs:
        is_shared = view.storage in taken or not view.storage.is_intermediate
        if is_shared and view.storage.n_bytes > 0:
            copy = new_view(view.shape, view.dtype)
            copies.append(Call(aten.clone.default, (view,), {}, results=(copy,), reads=[view.storage], mutates=[]))
            view = copy
        separate.append(view)
        taken.add(view.storage)
    return separate, copies


def _remove_unused_calls(calls: list[Call], output_storages: set[Storage]) -> list[Call]:
    """Keep only the calls that lead to an output, write to an outside tensor, or advance the random generator."""
    remaining = []
    needed = set(output_storages)
    for call in reversed(calls):
        if call.is_random or any(storage in needed or not storage.is_intermediate for storage in call.writes):
            remaining.append(call)
            needed.update(call.reads, call.mutates)
    remaining.reverse()
    return remaining


def _merge_relus(calls: list[Call], output_storages: set[Storage], mutated: set[Storage]) -> list[Call]:
    """Merge each ReLU into the layer just before it, if nothing else needs that layer's own result."""
    merged: list[Call] = []
    n_readers = Counter(storage for call in calls for storage in call.reads)
    for call in calls:
        if call.operator is aten.relu.default and merged and _can_apply_relu(merged[-1], call):
            storage = call.reads[0]
            if n_readers[storage] == 1 and storage not in output_storages and storage not in mutated:
                merged[-1] = _with_relu(merged[-1], call)
                continue
        merged.append(call)
    return merged


def _can_apply_relu(layer: Call, relu: Call) -> bool:
    """Whether the ReLU takes the layer's whole result, and keeps its elements in the same places."""
    if layer.operator not in _CAN_APPLY_RELU:
        return False
    layer_result, relu_input, relu_result = cast(list[View], [layer.results[0], relu.args[0], relu.results[0]])
    storage = relu_input.storage
    if layer_result.storage is not storage:
        return False
    if layer_result.layout == relu_input.layout == relu_result.layout:
        return True
    # The result may have been reshaped in between.
    views = (layer_result, relu_input, relu_result)
    return all(is_contiguous(view) and FLOAT_BYTES * numel(view) == storage.n_bytes for view in views)


def _with_relu(layer: Call, relu: Call) -> Call:
    """Make the call that does the work of both, and writes into the ReLU's result."""
    layer_result, *other_results = cast(tuple[View, ...], layer.results)
    relu_result = cast(View, relu.results[0])
    results = (layer_result._replace(storage=relu_result.storage), *other_results)
    return layer._replace(kwargs={**layer.kwargs, APPLIES_RELU: True}, results=results)


def _allocate(instructions: list[Instruction], output_storages: set[Storage]) -> int:
    """Give each intermediate storage a tensor from its first use to its last, and return the bytes that this takes.

    After that last use, the tensor serves another storage of the same size. The one that was freed last is reused
    first, since it is still in the processor's cache.
    """
    used_by_instruction = []
    last_use: dict[Storage, int] = {}
    for index, instruction in enumerate(instructions):
        touched = dict.fromkeys(instruction.writes + instruction.reads)
        used = [storage for storage in touched if storage.is_intermediate]
        used_by_instruction.append(used)
        last_use.update(dict.fromkeys(used, index))

    n_bytes = 0
    free_by_size: dict[int, list[th.Tensor | None]] = defaultdict(list)
    allocated: set[Storage] = set()
    for index, used in enumerate(used_by_instruction):
        for storage in used:
            if storage in allocated:
                continue
            allocated.add(storage)
            free = free_by_size[storage.n_bytes]
            if free:
                storage.tensor = free.pop()
            else:
                storage.tensor = th.empty(storage.n_bytes, dtype=th.uint8)
                n_bytes += storage.n_bytes
        for storage in used:
            if last_use[storage] == index and storage not in output_storages:
                free_by_size[storage.n_bytes].append(storage.tensor)
    return n_bytes


def _bytes_of_constants(computed: set[Storage], instructions: list[Instruction]) -> int:
    """Count the bytes of the results that were folded into constants, and that the instructions keep alive."""
    read = {storage for instruction in instructions for storage in instruction.reads}
    return sum(storage.n_bytes for storage in computed & read if not storage.is_intermediate)


def _group_into_steps(instructions: list[Instruction]) -> list[Callable[[], object]]:
    """Make one step of each stretch of kernels, and one of each instruction that is left to torch."""
    steps: list[Callable[[], object]] = []
    for are_kernels, group in groupby(instructions, lambda instruction: isinstance(instruction.function, Kernel)):
        if are_kernels:
            located = [(cast(Kernel, each.function), _map_views(_as_location, each.arguments)) for each in group]
            steps.append(KernelSequence(located).run)
        else:
            for instruction in group:
                function = cast(Callable[..., object], instruction.function)
                steps.append(partial(function, *_map_views(_as_tensor, instruction.arguments)))
    return steps


def _as_location(view: View) -> Location:
    assert view.storage.tensor is not None
    return Location(view.storage.tensor.untyped_storage(), view.offset * view.dtype.itemsize)


def _as_tensor(view: View) -> th.Tensor:
    assert view.storage.tensor is not None
    torch_storage = view.storage.tensor.untyped_storage()
    return th.empty(0, dtype=view.dtype).set_(torch_storage, view.offset, view.shape, view.strides)
