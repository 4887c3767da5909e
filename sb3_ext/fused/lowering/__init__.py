"""Lowering: turning traced calls of ATen operators into instructions for the kernels.

``lower_calls`` below is the way in. It looks each operator up in ``registry.LOWERINGS``, which the other modules fill.
A call that no kernel fits becomes an instruction that calls the operator in torch. So a missing lowering costs only
time, and a lowering may refuse any case that it does not want to handle.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch as th

from sb3_ext.fused.instructions import Emitter, Instruction, require
from sb3_ext.fused.kernels.base import Kernel

# Importing these registers their lowerings.
from sb3_ext.fused.lowering import axes, convolutions, copies, norms, pointwise, pooling, products  # noqa: F401
from sb3_ext.fused.lowering.registry import LOWERINGS
from sb3_ext.fused.tracing import Call, Storage, View
from sb3_ext.fused.views import numel

# These operators read only the shape of their first argument.
SHAPE_ONLY_OPERATORS = frozenset(
    ["zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full"]
)
# The keyword that is added to a call when the ReLU after it is merged into it.
APPLIES_RELU = "applies_relu"


def lower_calls(calls: list[Call], mutated: set[Storage]) -> list[Instruction]:
    """Turn calls into instructions. ``mutated`` has the storages that any call writes in place."""
    emitter = Emitter(mutated)
    for call in calls:
        if isinstance(call.operator, Kernel):
            emitter.instructions.append(Instruction(call.operator, list(call.args), call.reads, call.mutates))
        elif not emitter.try_lowering(partial(_lower_to_kernels, emitter, call)):
            emitter.instructions += _leave_to_torch(call)
    return emitter.instructions


def _lower_to_kernels(emitter: Emitter, call: Call) -> None:
    """Emit the kernels' instructions for a call, or raise ``NoKernel``."""
    name = call.name
    lowering_name = name.removesuffix("_")  # `add_` is lowered as `add` is, with its first argument as the result.
    require(lowering_name in LOWERINGS)
    if "batch_norm" not in name:  # Batch norm mutates its running statistics, and may return empty tensors.
        require(bool(call.mutates) == name.endswith("_"))  # This rules out overloads with `out=`.
        require(all(numel(value) > 0 for value in (*call.results, *call.args) if type(value) is View))
    out = call.results[0] if len(call.results) == 1 else call.results
    LOWERINGS[lowering_name](emitter, out, *call.args, **call.kwargs)


def _leave_to_torch(call: Call) -> list[Instruction]:
    """Make the instructions that call an operator in torch, and copy its results to where the program expects them."""
    # A result that the operator wrote in place needs no copying.
    outs = [view if view is not None and view.storage not in call.reads else None for view in call.results]
    reads = list(call.reads)
    if call.name in SHAPE_ONLY_OPERATORS:  # Torch still needs a tensor to take the shape from.
        reads.append(call.args[0].storage)
    kwargs = {name: value for name, value in call.kwargs.items() if name != APPLIES_RELU}

    instructions = [Instruction(_call_in_torch, [call.operator, outs, call.args, kwargs], reads, call.writes)]
    if APPLIES_RELU in call.kwargs:
        instructions.append(Instruction(th.relu_, [outs[0]], reads=[], writes=call.writes))
    return instructions


def _call_in_torch(
    operator: Callable[..., th.Tensor | Sequence[th.Tensor]],
    outs: list[th.Tensor | None],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> None:
    returned = operator(*args, **kwargs)
    results = returned if isinstance(returned, list | tuple) else (returned,)
    for out, result in zip(outs, results, strict=True):
        if out is not None:
            out.copy_(result)
