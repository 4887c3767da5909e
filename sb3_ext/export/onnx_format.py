"""Putting an exported graph in the form that ONNX Runtime 1.12 reads, with nothing in it about where it was made.

That runtime reads opset 17, and torch writes opset 18 at the least. The converter in ``onnx`` knows no way down for
Split, Pad, Resize or Mish, so the operators that changed between the two are rewritten here.
"""

import math
from collections.abc import Sequence
from copy import deepcopy

import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper
from onnxscript import ir

from sb3_ext._version import __version__

# The newest file format, and the newest set of operators, that ONNX Runtime 1.12 reads.
_IR_VERSION = 8
_OPSET = 17

# A graph's constant tensors by name, and the shapes of its values by name.
_Constants = dict[str, onnx.TensorProto]
_Shapes = dict[str, Sequence[onnx.TensorShapeProto.Dimension]]


def portable(exported: ir.Model, input_names: list[str], metadata: dict[str, str]) -> onnx.ModelProto:
    """Turn the result of torch's exporter into the checked model to write, with these input names and metadata."""
    for value, name in zip(exported.graph.inputs, input_names, strict=True):
        value.name = name
    ir.passes.common.NameFixPass()(exported)  # A key of the user's may be the name of a value inside, such as `linear`.

    model = ir.to_proto(exported)
    _remove_annotations(model)
    model.ir_version = _IR_VERSION
    model.producer_name = "sb3_ext"
    model.producer_version = __version__
    helper.set_model_props(model, metadata)
    onnx.checker.check_model(model, full_check=True)

    try:
        return _lower_model(model)
    except (LookupError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return model  # The user's network has an operator that opset 17 lacks, such as Col2Im.


def _remove_annotations(message: Message) -> None:
    """Remove the exporter's notes at every depth. They hold stack traces, with the author's paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            is_single = hasattr(value, "ListFields")
            children = [value] if is_single else value
            for child in children:
                _remove_annotations(child)


def _lower_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of a model in opset 17. The checker raises if anything is left that only 18 has."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.input, *graph.value_info)}
    nodes = []
    for node in graph.node:
        nodes += _lower_node(deepcopy(node), constants, shapes)

    # A constant that has become an attribute is no longer needed.
    used_before = {name for node in graph.node for name in node.input}
    used_now = {name for node in nodes for name in node.input}
    unused = used_before - used_now

    lowered = deepcopy(model)
    del lowered.graph.node[:]
    lowered.graph.node.extend(nodes)
    del lowered.graph.initializer[:]
    lowered.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name not in unused)
    standard_opset = next(opset for opset in lowered.opset_import if not opset.domain)
    standard_opset.version = _OPSET
    onnx.checker.check_model(lowered, full_check=True)
    return lowered


def _lower_node(node: onnx.NodeProto, constants: _Constants, shapes: _Shapes) -> list[onnx.NodeProto]:
    """Return the nodes of opset 17 that compute what a node of opset 18 does. Raise a ``LookupError`` if none can."""
    if node.domain:  # Not a standard operator.
        return [node]
    schema = onnx.defs.get_schema(node.op_type, _OPSET + 1)
    if schema.since_version <= _OPSET:
        return [node]

    inputs = list(node.input)
    output = node.output[0]
    if node.op_type == "Mish":  # x * tanh(softplus(x))
        return [
            helper.make_node("Softplus", inputs, [f"{output}/softplus"]),
            helper.make_node("Tanh", [f"{output}/softplus"], [f"{output}/tanh"]),
            helper.make_node("Mul", [*inputs, f"{output}/tanh"], [output]),
        ]

    # Drop the attributes that are at their defaults, since opset 17 does not know those that 18 added.
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    for name, declared in schema.attributes.items():
        has_default = bool(declared.default_value.name)
        if has_default and attributes.get(name) == helper.get_attribute_value(declared.default_value):
            del attributes[name]

    if attributes.get("reduction") in (b"min", b"max"):
        raise LookupError("Opset 17 scatters only sums and products")

    # A reduction's axes were an attribute, and became its second input.
    if node.op_type.startswith("Reduce") and len(inputs) == 2:
        axes_name = inputs.pop()
        if axes_name:
            attributes["axes"] = numpy_helper.to_array(constants[axes_name]).ravel().tolist() or None

    # A Split could not be given a number of parts, of which the last may be shorter. Give it their sizes.
    nodes = []
    n_parts = attributes.pop("num_outputs", 0)
    if n_parts:
        length = shapes[inputs[0]][attributes.get("axis", 0)].dim_value  # 0 if it is not known.
        if length:
            size = math.ceil(length / n_parts)
            sizes = [size] * (n_parts - 1)
            sizes.append(length - sum(sizes))
            inputs.append(f"{output}/sizes")
            nodes.append(helper.make_node("Constant", [], [f"{output}/sizes"], value_ints=sizes))

    nodes.append(helper.make_node(node.op_type, inputs, node.output, node.name, **attributes))
    return nodes
