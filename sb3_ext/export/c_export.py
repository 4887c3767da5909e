"""Exporting a model's deterministic ``predict`` as a C99 source file and its header.

The code comes from ``emx-onnx-cgen``, which compiles an ONNX graph. This module gives that graph flat inputs and
outputs for a single observation, makes the generated code private to its file, and adds the one public function.
"""

import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ext.datasets.tables.layout import Layout
from sb3_ext.envs.action_structure import has_only_choices
from sb3_ext.export import c_interface, onnx_export
from sb3_ext.export.c_interface import C_TYPES, Interface
from sb3_ext.export.predict_module import PredictModule, finite_or_zero
from sb3_ext.saving.archive import atomic_writer
from sb3_ext.utils import extras

if TYPE_CHECKING:
    from onnx import ModelProto

# The generated function, which the public one calls.
_NETWORK = "sb3_ext_network"
_FILE_STEM = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
# C's keywords, and the functions of libm that Python's `math` lacks.
_RESERVED_NAMES = re.compile(
    "auto|bool|break|case|char|const|continue|default|do|double|else|enum|extern|false|float|for|goto|if|inline|int|"
    "long|main|register|restrict|return|short|signed|sizeof|static|struct|switch|true|typedef|union|unsigned|void|"
    "volatile|while|abs|fmax|fmin|rint|round"
)
# Takes the place of `string.h`, so that the file needs no library but libm.
_COPY_BYTES = """\
#include <stddef.h>

static inline void sb3_ext_copy(void *target, const void *source, size_t n_bytes) {
    for (size_t i = 0; i < n_bytes; ++i) {
        ((unsigned char *)target)[i] = ((const unsigned char *)source)[i];
    }
}
"""


class _FlatPredict(nn.Module):
    """A ``PredictModule`` whose observation and action are each one row. It leaves out any Q-values."""

    def __init__(self, module: PredictModule, has_integer_action: bool):
        super().__init__()
        self.module = module
        self.action_type = th.int32 if has_integer_action else th.float32

    def forward(self, observation: th.Tensor, *other_inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        """Return the action, the next state if there is a memory, and whether the inputs were valid."""
        # Discrete parts come as floats too, and a NaN has no integer.
        is_finite = th.ones(1, dtype=th.bool)
        if observation.is_floating_point():
            observation, is_finite = finite_or_zero(observation)
        parts = []
        start = 0
        for space in self.module.observed.values():
            size = int(np.prod(space.shape or ()))
            part = observation[:, start : start + size].reshape(1, *(space.shape or ()))
            parts.append(part.float() if space.dtype == np.float32 else part)
            start += size

        outputs = dict(zip(self.module.output_names(), self.module(*parts, *other_inputs), strict=True))
        action_parts = [values for name, values in outputs.items() if name.partition("/")[0] == "action"]
        action = th.cat([values.reshape(1, -1).to(self.action_type) for values in action_parts], 1)
        next_state = [outputs["next_state"]] if "next_state" in outputs else []
        return action, *next_state, outputs["valid"] & is_finite


def export(model: Any, path: str | os.PathLike) -> None:
    """Write the two files that ``model.export_c`` describes."""
    files = generate(model, path)
    source_path, header_path = files
    # Neither file replaces an earlier one until both are written.
    with atomic_writer(source_path, ".c") as source, atomic_writer(header_path, ".h") as header:
        source.write(files[source_path])
        header.write(files[header_path])


def paths_for(path: str | os.PathLike) -> tuple[Path, Path]:
    """Check the name that the user gave, and return the paths of the source file and the header."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"`path` must be the path of a .c file, since a header goes beside it, not {path!r:.200}")
    stem = Path(path).name.removesuffix(".c")
    if not _FILE_STEM.fullmatch(stem) or _RESERVED_NAMES.fullmatch(stem) or hasattr(math, stem):
        raise ValueError(
            f"The file's name becomes that of a C function, which {stem!r} cannot be. Use a name such as policy.c, of "
            "ASCII letters, digits, _ and -, that starts with a letter and is no name that C has."
        )
    return Path(path).with_name(f"{stem}.c"), Path(path).with_name(f"{stem}.h")


def generate(model: Any, path: str | os.PathLike) -> dict[Path, bytes]:
    """Give the content of the source file and of the header, by their paths."""
    source_path, header_path = paths_for(path)
    extras.require("c", "Exporting to C", "onnx", "onnxscript", "emx_onnx_cgen")
    module = onnx_export.predict_module_of(model)
    interface = _interface_of(model, module, function=source_path.stem.replace("-", "_"))

    observation_size = sum(field.size for field in interface.observation_fields)
    examples = {"observation": np.zeros((1, observation_size), interface.observation_type)}
    examples.update(onnx_export.examples_of_other_inputs(module, n_rows=1))
    output_names = ["action", "next_state", "valid"] if interface.state_size else ["action", "valid"]
    flat_module = _FlatPredict(module, has_integer_action=interface.action_type is np.int32)
    graph = onnx_export.trace(flat_module, examples, output_names)

    source = f'#include "{header_path.name}"\n{_COPY_BYTES}\n{_network_code(graph)}\n{_public_function(interface)}'
    header = c_interface.header(interface, model._file_header()["algorithm"])
    return {source_path: source.encode(), header_path: header.encode()}


def _interface_of(model: Any, module: PredictModule, function: str) -> Interface:
    layout = model._trainer.names.layout or Layout([], [], [])
    memory = module.memory
    return Interface(
        function=function,
        observation_type=_observation_type(list(module.observed.values())),
        observation_fields=c_interface.fields_of(model.observation_space, layout.observations),
        action_type=np.int32 if has_only_choices(model.action_space) else np.float32,
        action_fields=c_interface.fields_of(model.action_space, layout.actions),
        mask_sizes=module.actions.sizes if module.takes_masks else [],
        state_type=None if memory is None else memory.dtype.type,
        state_size=0 if memory is None else memory.blank(1).size,
    )


def _observation_type(parts: list[spaces.Space]) -> Any:
    """Choose bytes for an image, doubles where floats would round a part's values, and otherwise floats."""
    if all(is_image_space(part) for part in parts):
        return np.uint8
    boxes = [part for part in parts if isinstance(part, spaces.Box)]
    return np.float32 if all(np.can_cast(part.dtype, np.float32) for part in boxes) else np.float64


def _network_code(graph: "ModelProto") -> str:
    """Compile a graph to C that has its weights inside, and no name that another file could see."""
    from emx_onnx_cgen import CodegenError, Compiler, ShapeInferenceError, UnsupportedOpError
    from emx_onnx_cgen.compiler import CompilerOptions

    _number_the_values(graph)
    # With both thresholds at 0, no weight goes to a separate file, and no array onto the stack.
    options = CompilerOptions(model_name=_NETWORK, large_weight_threshold=0, large_temp_threshold_bytes=0)
    try:
        code = Compiler(options).compile(graph)
    except (CodegenError, ShapeInferenceError, UnsupportedOpError) as error:
        raise ValueError(f"The model's networks cannot be written in C: {error}. `export_onnx` may work.") from error

    # Make everything static, so that several policies can be linked into one program.
    code = re.sub(r"^extern const .*\n", "", code, flags=re.MULTILINE)
    code = re.sub(r"^(?=const |void )", "static ", code, flags=re.MULTILINE)
    code = re.sub(rf"^_Bool {_NETWORK}_load\(.*?^}}\n", "", code, flags=re.MULTILINE | re.DOTALL)
    code = code.replace("#include <string.h>\n", "").replace("memcpy(", "sb3_ext_copy(")
    # C99 warns where a matrix is passed as a const matrix, as in each call of a node. It accepts a `void *`.
    return re.sub(r"^(    node\w+\()(.*)(?=\);$)", _cast_arguments, code, flags=re.MULTILINE)


def _cast_arguments(call: re.Match[str]) -> str:
    return call[1] + ", ".join(f"(void *){argument}" for argument in call[2].split(", "))


def _number_the_values(model: "ModelProto") -> None:
    """Rename a graph's inner values, whose names may hold the user's keys, and would be pasted into the code."""
    graph = model.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)}
    names[""] = ""  # An optional input that is left out.

    def renamed(name: str) -> str:
        return names.setdefault(name, f"v{len(names)}")

    for value in (*graph.initializer, *graph.value_info):
        value.name = renamed(value.name)
    for node in graph.node:
        node.name = ""
        node.input[:] = map(renamed, list(node.input))
        node.output[:] = map(renamed, list(node.output))


def _public_function(interface: Interface) -> str:
    """Write the function that the header declares. It hands out the network's results only if they are valid."""
    prefix = interface.prefix
    declarations = [f"static {C_TYPES[interface.action_type]} chosen[{prefix}_ACTION_SIZE];"]
    inputs = ["observation"]
    outputs = ["chosen"]
    copies = ["sb3_ext_copy(action, chosen, sizeof chosen);"]
    if interface.state_size:
        declarations.append(f"static {C_TYPES[interface.state_type]} next_state[{prefix}_STATE_SIZE];")
        inputs += ["state", "&episode_start"]
        outputs.append("next_state")
        copies.append("sb3_ext_copy(state, next_state, sizeof next_state);")
    if interface.mask_sizes:
        inputs.append("action_masks")
    arguments = ", ".join(f"(void *){name}" for name in (*inputs, *outputs, "&is_valid"))
    body = [
        *declarations,
        "bool is_valid;",
        f"{_NETWORK}({arguments});",
        "if (!is_valid) {",
        "    return 1;",
        "}",
        *copies,
        "return 0;",
    ]
    return interface.signature() + " {\n" + "".join(f"    {line}\n" for line in body) + "}\n"
