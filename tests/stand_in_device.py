"""A torch device that is not the CPU, but computes real numbers. Import this module, then pass ``device="standin"``.

Its tensors are in host memory, and CPU kernels do the work. As CUDA does, it refuses ``.numpy()`` and mixing with CPU
tensors, and has its own random generator. It shows nothing of a GPU's speed, rounding, memory or missing operators.

It uses private API of torch 2.13, and cannot be undone. So only a process of its own may import it.
"""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch as th
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "standin"
copies = Counter()  # "uploads" and "downloads": each would wait for a real device.

_refused_dtypes = set()
_generator = th.Generator()
_CPU_KERNELS = th._C.DispatchKeySet(th._C.DispatchKey.CPU)
_INDEXING = ("index", "index_put_", "_index_put_impl_")  # These take their indices from the CPU too.
_READING = ("_local_scalar_dense", "nonzero", "equal", "masked_select")  # The CPU needs their result, or its size.
# Torch has no CPU kernel under these names, or none that it would choose for another device.
_ALSO_ON_HOST = ("copy_", "stack", "convolution", "convolution_backward", "native_layer_norm")


@contextmanager
def without_float64():
    """Refuse float64, as Apple's MPS does."""
    _refused_dtypes.add(th.float64)
    try:
        yield
    finally:
        _refused_dtypes.clear()


class _DeviceModule(backend_registration._DummyBackendModule):
    """What ``torch.cuda`` is for CUDA."""

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=0):
        return _generator.get_state()

    def set_rng_state(self, state, device=0):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [th.float16, th.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
DEVICE = th.device(NAME, 0)


# ---- The same memory, as a tensor of the device or of the CPU


def _point_at(tensor, storage, like):
    set_storage = th.ops.aten.set_.source_Storage_storage_offset
    set_storage.redispatch(_CPU_KERNELS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def _on_device(host, into=None):
    if host.dtype in _refused_dtypes:
        raise TypeError(f"Cannot convert a {NAME} tensor to {host.dtype}")
    memory = host.untyped_storage()
    storage = th._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host = memory
    if into is None:
        into = th._C._acc.create_empty_tensor((0,), host.dtype)
    return _point_at(into, storage, host)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    return _point_at(th.empty(0, dtype=tensor.dtype), tensor.untyped_storage().host, tensor)


# ---- Running an operator


def _check_and_count(name, args, tensors):
    """Refuse the mixing of devices that CUDA refuses, and count the copies that it would make."""
    on_cpu = [tensor for tensor in tensors if tensor.is_cpu]
    n_cpu_arrays = sum(tensor.ndim > 0 for tensor in on_cpu)  # A scalar is passed to a kernel by value.
    if name == "copy_" and args[0].is_cpu:
        copies["downloads"] += 1
    elif name == "copy_" or (name in _INDEXING and not args[0].is_cpu):
        copies["uploads"] += n_cpu_arrays
    elif n_cpu_arrays or (on_cpu and name.startswith(("_fused", "cat", "stack"))):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {DEVICE} and cpu in `{name}`")
    elif on_cpu and name.endswith("_") and on_cpu[0] is args[0]:
        raise RuntimeError(f"`{name}` cannot write a result from {DEVICE} into a tensor on cpu")
    elif name in _READING:
        copies["downloads"] += 1


def _call_on_host(operator, args, kwargs):
    is_random = th.Tag.nondeterministic_seeded in operator.tags
    declared = zip(operator._schema.arguments, args, strict=False)
    if any(str(argument.type) == "Tensor" and not th.is_tensor(value) for argument, value in declared):
        operator = operator.overloadpacket  # A number that stood for a tensor arrives as a number.
    if not is_random:
        return operator(*args, **kwargs)
    with th.random.fork_rng([], device_type=NAME):
        th.set_rng_state(_generator.get_state())
        result = operator(*args, **kwargs)
        _generator.set_state(th.get_rng_state())
    return result


def _run(operator, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, th.Tensor)]
    _check_and_count(operator.overloadpacket.__name__, args, tensors)

    hosts = {id(tensor): _on_host(tensor) for tensor in tensors}
    args, kwargs = tree_map_only(th.Tensor, lambda tensor: hosts[id(tensor)], (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    result = _call_on_host(operator, args, kwargs)

    originals = {}
    for tensor in tensors:
        host = hosts[id(tensor)]
        originals[id(host)] = tensor
        was_resized = tensor.shape != host.shape or tensor.data_ptr() != host.data_ptr()
        if was_resized:
            _on_device(host, into=tensor)
    # An operator that works in place returns the tensor that it was given.
    return tree_map_only(
        th.Tensor, lambda host: originals[id(host)] if id(host) in originals else _on_device(host), result
    )


def _register_operators(library):
    has_kernel = th._C._dispatch_has_kernel_for_dispatch_key
    for full_name in th._C._dispatch_get_all_op_names():
        if not full_name.startswith("aten::") or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(th.ops.aten, name), overload or "default")
        has_cpu_kernel = has_kernel(full_name, "CPU")
        if has_cpu_kernel and (operator.is_view or name in ("set_", "is_set_to")):
            library.impl(operator, partial(operator.redispatch, _CPU_KERNELS), "PrivateUse1")
        elif has_cpu_kernel or name in _ALSO_ON_HOST or name.startswith("_foreach"):
            library.impl(operator, partial(_run, operator), "PrivateUse1")
    # So that `module.to` keeps its parameters, as it does with CUDA.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", lambda first, second: True, key)


_library = th.library.Library("aten", "IMPL")  # The operators stay registered while this lives.
_register_operators(_library)


# ---- Storages, for which the device has no allocator


def _restore_storage(storage, location):
    """For ``torch.load(map_location=...)``."""
    if not location.startswith(NAME):
        return None
    return _on_device(th.empty(0, dtype=th.uint8).set_(storage)).untyped_storage()


def _clone_storage(storage, clone=th.UntypedStorage.clone):
    """For ``copy.deepcopy``."""
    if hasattr(storage, "host"):
        return _restore_storage(storage.host.clone(), NAME)
    return clone(storage)


th.serialization.register_package(0, lambda storage: None, _restore_storage)
th.UntypedStorage.clone = _clone_storage
