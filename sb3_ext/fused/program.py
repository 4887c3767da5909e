"""From a trace to something that runs: less what is not needed, in as little memory as will do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeVar, cast

import torch as th

from sb3_ext.fused.kernels.rows import Kernel
from sb3_ext.fused.kernels.tables import Place, Table
from sb3_ext.fused.lowering import LOWERINGS
from sb3_ext.fused.rows import NoKernel, Row, Rows, is_contiguous, require, size_of
from sb3_ext.fused.tracing import Call, Memory, View

Nested = TypeVar("Nested")
aten = th.ops.aten
# They read only their argument's shape.
_LIKE = {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full"}
# Their kernels can apply a ReLU as they write.
_RECTIFYING = (aten.addmm.default, aten.native_batch_norm.default, aten.convolution.default)


class Program:
    """Its ``steps`` do the calls again, on whatever their inputs and weights hold by then, and fill ``outputs``."""

    def __init__(self, calls: list[Call], outputs: list[View]):
        changed = {memory for call in calls for memory in call.changes}
        computed = {memory for call in calls for memory in _written(call) if memory.is_made}
        calls, same = _simplified(calls, changed)
        outputs = _replaced(outputs, same)
        kept: set[Memory] = set()
        for index, view in enumerate(outputs):  # The caller may write into them.
            if view.memory.n_bytes and (view.memory in kept or not view.memory.is_made):
                outputs[index] = own = Rows.new(view.shape, view.dtype)
                calls.append(Call(aten.clone.default, (view,), {}, (own,), [view.memory], []))
            kept.add(outputs[index].memory)
        rows = _lowered(_with_fused_relus(_needed(calls, kept), kept, changed), changed)
        self.n_bytes = _place(rows, kept) + _size_of_constants(computed, rows)
        self.rows = rows
        self.outputs = [_tensor(view) for view in outputs]
        self.steps: list[Callable[[], object]] = []
        for are_compiled, some in groupby(rows, lambda row: isinstance(row.kernel, Kernel)):
            if are_compiled:
                table = Table([(row.kernel, [_table_entry(entry) for entry in row.entries]) for row in some])
                self.steps.append(table.run)
            else:
                self.steps += [partial(row.kernel, *_mapped(_tensor, row.entries)) for row in some]


def _mapped(function: Callable[[View], object], value: Any) -> Any:
    if type(value) is View:
        return function(value)
    if type(value) is dict:
        return {name: _mapped(function, item) for name, item in value.items()}
    return type(value)([_mapped(function, item) for item in value]) if type(value) in (tuple, list) else value


def _replaced(value: Nested, same: dict[Memory, Memory]) -> Nested:
    return _mapped(lambda view: view._replace(memory=same[view.memory]) if view.memory in same else view, value)


def _name(call: Call) -> str:
    return "" if isinstance(call.operator, Kernel) else call.operator.overloadpacket.__name__


def _is_random(call: Call) -> bool:
    return not isinstance(call.operator, Kernel) and th.Tag.nondeterministic_seeded in call.operator.tags


def _written(call: Call) -> list[Memory]:
    return [*call.changes, *(view.memory for view in call.results if view is not None)]


def _simplified(calls: list[Call], changed: set[Memory]) -> tuple[list[Call], dict[Memory, Memory]]:
    """Without the calls that give constants, or what an earlier one gave. Also which memory stands in for which."""
    result: list[Call] = []
    same: dict[Memory, Memory] = {}
    constants: set[Memory] = set()
    earlier: dict[tuple[object, ...], Call] = {}
    for call in calls:
        if not same.keys().isdisjoint(call.reads):
            args, kwargs = _replaced((call.args, call.kwargs), same)
            call = call._replace(args=args, kwargs=kwargs, reads=[same.get(memory, memory) for memory in call.reads])
        call = call._replace(reads=[]) if _name(call) in _LIKE else call
        written = _written(call)
        if _is_random(call) or not changed.isdisjoint(written) or not changed.isdisjoint(call.reads):
            result.append(call)
        elif constants.issuperset(call.reads):
            constants.update(written)
            for memory in written:
                memory.is_made = False
        else:
            key = call.operator, call.args, *call.kwargs.items(), *(view and view[1:] for view in call.results)
            if (first := earlier.setdefault(key, call)) is call:
                result.append(call)
            else:
                same.update(zip(written, _written(first), strict=True))
    return result, same


def _needed(calls: list[Call], kept: set[Memory]) -> list[Call]:
    result, needed = [], set(kept)
    for call in reversed(calls):
        if _is_random(call) or any(memory in needed or not memory.is_made for memory in _written(call)):
            result.append(call)
            needed.update(call.reads, call.changes)
    return result[::-1]


def _with_fused_relus(calls: list[Call], kept: set[Memory], changed: set[Memory]) -> list[Call]:
    result: list[Call] = []
    readers = Counter(memory for call in calls for memory in call.reads)
    for call in calls:
        if call.operator is aten.relu.default and result and (last := result[-1]).operator in _RECTIFYING:
            (view, *others), memory = last.results, call.reads[0]
            assert view is not None
            is_alone = readers[memory] == 1 and memory not in kept and memory not in changed
            shapes = cast(list[View], [view, call.args[0], call.results[0]])  # A layer may reshape its result.
            is_whole = all(is_contiguous(each) and 4 * size_of(each) == memory.n_bytes for each in shapes)
            if is_alone and view.memory is memory and (is_whole or view[1:] == shapes[1][1:] == shapes[2][1:]):
                results = view._replace(memory=shapes[2].memory), *others
                result[-1] = last._replace(kwargs={**last.kwargs, "rectifies": True}, results=results)
                continue
        result.append(call)
    return result


def _lowered(calls: list[Call], changed: set[Memory]) -> list[Row]:
    rows = Rows(changed)
    for call in calls:
        if isinstance(call.operator, Kernel):
            rows.rows.append(Row(call.operator, list(call.args), call.reads, call.changes))
            continue
        n_rows, copies = len(rows.rows), len(rows.copies)
        try:
            lower = LOWERINGS.get(_name(call).removesuffix("_"))
            views = [value for value in (*call.results, *call.args) if type(value) is View]
            is_plain = bool(call.changes) == _name(call).endswith("_") and all(map(size_of, views))
            require(lower and (is_plain or "batch_norm" in _name(call)))  # It has statistics, which may be empty.
            lower(rows, call.results[0] if len(call.results) == 1 else call.results, *call.args, **call.kwargs)  # type: ignore[misc]
        except (NoKernel, TypeError):  # The second for an overload with other arguments.
            del rows.rows[n_rows:]
            rows.copies = dict(list(rows.copies.items())[:copies])
            # What it changes in place needs no copying.
            results = [view if view and view.memory not in call.reads else None for view in call.results]
            shapes = [call.args[0].memory] if _name(call) in _LIKE else []
            kwargs = {name: value for name, value in call.kwargs.items() if name != "rectifies"}
            entries = [call.operator, results, call.args, kwargs]
            rows.rows.append(Row(_in_torch, entries, call.reads + shapes, _written(call)))
            if "rectifies" in call.kwargs:
                rows.rows.append(Row(th.relu_, [results[0]], [], _written(call)))
    return rows.rows


def _in_torch(
    operator: Callable[..., th.Tensor | Sequence[th.Tensor]],
    outs: list[th.Tensor | None],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> None:
    results = operator(*args, **kwargs)
    for out, result in zip(outs, results if isinstance(results, list | tuple) else (results,), strict=True):
        if out is not None:
            out.copy_(result)


def _place(rows: list[Row], kept: Iterable[Memory]) -> int:
    """Give each result room from its first use to its last, and return the bytes that this takes.

    Room that was used lately is still in the processor's cache, so it is used again first.
    """
    n_bytes = 0
    used = [[memory for memory in dict.fromkeys(row.writes + row.reads) if memory.is_made] for row in rows]
    last = {memory: index for index, memories in enumerate(used) for memory in memories} | dict.fromkeys(kept, -1)
    free: dict[int, list[th.Tensor | None]] = defaultdict(list)
    placed: set[Memory] = set()
    for index, memories in enumerate(used):
        for memory in memories:
            if memory not in placed:
                placed.add(memory)
                spare = free[memory.n_bytes]
                if not spare:
                    spare.append(th.empty(memory.n_bytes, dtype=th.uint8))
                    n_bytes += memory.n_bytes
                memory.tensor = spare.pop()
        for memory in memories:
            if last[memory] == index:
                free[memory.n_bytes].append(memory.tensor)
    return n_bytes


def _size_of_constants(computed: set[Memory], rows: list[Row]) -> int:
    """Count the bytes of the results that were computed once, when recording, and that the rows keep."""
    read = {memory for row in rows for memory in row.reads}
    return sum(memory.n_bytes for memory in computed & read if not memory.is_made)


def _table_entry(entry: View | int | float) -> Place | int | float:
    if not isinstance(entry, View):
        return entry
    assert entry.memory.tensor is not None
    return Place(entry.memory.tensor.untyped_storage(), entry.offset * entry.dtype.itemsize)


def _tensor(view: View) -> th.Tensor:
    assert view.memory.tensor is not None
    return th.empty(0, dtype=view.dtype).set_(view.memory.tensor.untyped_storage(), *view[1:4])
