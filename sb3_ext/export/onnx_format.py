"""An exported graph in the form that ONNX Runtime 1.12 reads, with nothing in it about where it was made.

Torch writes opset 18 at the least, and onnx's converter knows no way down for Split, Pad, Resize or Mish.
"""

from collections.abc import Sequence
from copy import deepcopy

import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper
from onnxscript import ir

from sb3_ext._version import __version__

_IR_VERSION, _OPSET = 8, 17


def portable(exported: ir.Model, input_names: list[str], metadata: dict[str, str]) -> onnx.ModelProto:
    for value, name in zip(exported.graph.inputs, input_names, strict=True):
        value.name = name
    ir.passes.common.NameFixPass()(exported)  # A key of the user's may be the name of a value inside, such as `linear`.
    _clear_notes(model := ir.to_proto(exported))
    model.ir_version, model.producer_name, model.producer_version = _IR_VERSION, "sb3_ext", __version__
    helper.set_model_props(model, metadata)
    onnx.checker.check_model(model, full_check=True)
    return _at_oldest_opset(model)


def _at_oldest_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """A network of the user's with an operator that opset 17 lacks, such as ``Col2Im``, stays at 18."""
    older, graph = deepcopy(model), model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.input, *graph.value_info)}
    try:
        nodes = [new for node in graph.node for new in _lowered(deepcopy(node), constants, shapes)]
        unused = {name for node in graph.node for name in node.input} - {name for node in nodes for name in node.input}
        del older.graph.node[:], older.graph.initializer[:]
        older.graph.node.extend(nodes)
        older.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name not in unused)
        next(opset for opset in older.opset_import if not opset.domain).version = _OPSET
        onnx.checker.check_model(older, full_check=True)
    except (LookupError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return model
    return older


def _clear_notes(message: Message) -> None:
    """They hold stack traces, with the author's paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _clear_notes(child)


def _lowered(
    node: onnx.NodeProto,
    constants: dict[str, onnx.TensorProto],
    shapes: dict[str, Sequence[onnx.TensorShapeProto.Dimension]],
) -> list[onnx.NodeProto]:
    """The same in opset 17. The checker refuses whatever is left that only 18 has."""
    if node.domain or (schema := onnx.defs.get_schema(node.op_type, _OPSET + 1)).since_version <= _OPSET:
        return [node]
    inputs, (output, *_), before = list(node.input), node.output, []
    options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    for name, attribute in schema.attributes.items():  # Opset 18's new options, at their defaults, change nothing.
        if attribute.default_value.name and options.get(name) == helper.get_attribute_value(attribute.default_value):
            del options[name]
    if node.op_type == "Mish":
        return [
            helper.make_node("Softplus", inputs, [f"{output}/softplus"]),
            helper.make_node("Tanh", [f"{output}/softplus"], [f"{output}/tanh"]),
            helper.make_node("Mul", [*inputs, f"{output}/tanh"], [output]),
        ]
    if options.get("reduction") in (b"min", b"max"):
        raise LookupError("Opset 17 scatters only sums and products")
    if node.op_type.startswith("Reduce") and len(inputs) == 2 and (name := inputs.pop()):
        options["axes"] = numpy_helper.to_array(constants[name]).ravel().tolist() or None
    parts = options.pop("num_outputs", 0)  # A Split's, whose last part may be shorter.
    if parts and (length := shapes[inputs[0]][options.get("axis", 0)].dim_value):
        size = -(-length // parts)
        sizes = [size] * (parts - 1) + [length - size * (parts - 1)]
        inputs.append(f"{output}/sizes")
        before.append(helper.make_node("Constant", [], inputs[-1:], value_ints=sizes))
    return [*before, helper.make_node(node.op_type, inputs, node.output, node.name, **options)]
