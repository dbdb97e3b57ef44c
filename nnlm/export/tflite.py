"""From an ONNX graph of fixed shapes to a TFLite file, without TensorFlow.

It keeps to float32 and to early built-in operators, so that old runtimes load the file too.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import import_extra

onnx = import_extra("onnx", "export")
flatbuffers = import_extra("flatbuffers", "openwakeword")
tflite = import_extra("tflite", "openwakeword")

_Shape: TypeAlias = Sequence[int]
_Operand: TypeAlias = int | HostArray  # a tensor's number, or a constant

_ALIKE = {
    "Add": "ADD",
    "Sub": "SUB",
    "Mul": "MUL",
    "Div": "DIV",
    "Min": "MINIMUM",
    "Sqrt": "SQRT",
    "Relu": "RELU",
    "Sigmoid": "LOGISTIC",
    "Tanh": "TANH",
    "Pow": "POW",
}
# The table of options that an operator takes.
_OPTIONS = {
    "ADD": "AddOptions",
    "SUB": "SubOptions",
    "MUL": "MulOptions",
    "DIV": "DivOptions",
    "MEAN": "ReducerOptions",
    "SOFTMAX": "SoftmaxOptions",
    "CONCATENATION": "ConcatenationOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
}
_VERSIONS = {"DEPTHWISE_CONV_2D": 2}  # for its dilation; the others are of version 1
_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # of constants, which a runtime reads where they lie in the file


@final
class UnknownOperator(Exception):
    """Its argument is the kind of an ONNX operator that has no translation."""


def _integers(values: Any) -> HostArray:
    return np.array(values, np.int32)


@final
class _File:
    """A flatbuffer is written from its leaves up, so tensors and operators go into it as they come."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder()
        self.shapes: list[_Shape] = []
        self._tensors: list[int] = []
        self._operators: list[int] = []
        self._kinds: list[str] = []
        self._buffers = [self._table("Buffer")]  # the first is empty, for tensors that are not constant

    def _table(self, kind: str, /, **fields: Any) -> int:
        """The fields have the schema's names. A list holds tables, and an array numbers."""
        builder = self._builder
        for name, value in fields.items():
            if isinstance(value, str):
                fields[name] = builder.CreateString(value)
            elif isinstance(value, bytes):
                builder.Prep(_ALIGNMENT, len(value))
                fields[name] = builder.CreateByteVector(value)
            elif isinstance(value, np.ndarray):
                fields[name] = builder.CreateNumpyVector(value)
            elif isinstance(value, list):
                builder.StartVector(4, len(value), 4)
                for table in reversed(value):
                    builder.PrependUOffsetTRelative(table)
                fields[name] = builder.EndVector()
        getattr(tflite, f"{kind}Start")(builder)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(builder, value)
        return int(getattr(tflite, f"{kind}End")(builder))

    def tensor(self, shape: _Shape, name: str = "", constant: HostArray | None = None) -> int:
        number, kind, buffer = len(self._tensors), tflite.TensorType.FLOAT32, 0
        if constant is not None:
            real = constant.dtype.kind == "f"
            kind, buffer = kind if real else tflite.TensorType.INT32, len(self._buffers)
            data = constant.astype("<f4" if real else "<i4").tobytes()
            self._buffers.append(self._table("Buffer", Data=data))
        name = name or f"tensor_{number}"
        self._tensors.append(
            self._table("Tensor", Shape=_integers(shape), Type=kind, Buffer=buffer, Name=name)
        )
        self.shapes.append(shape)
        return number

    def op(self, kind: str, shape: _Shape, *operands: _Operand, name: str = "", **options: Any) -> int:
        """Add an operator whose result has this shape, and return the result."""
        inputs = [x if isinstance(x, int) else self.tensor(x.shape, constant=x) for x in operands]
        result = self.tensor(shape, name)
        if kind not in self._kinds:
            self._kinds.append(kind)
        fields = {"Inputs": _integers(inputs), "Outputs": _integers([result])}
        if table := _OPTIONS.get(kind):
            fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, table)
            options = {"BuiltinOptions": self._table(table, **options)}
        self._operators.append(
            self._table("Operator", OpcodeIndex=self._kinds.index(kind), **fields, **options)
        )
        return result

    def reshaped(self, x: _Operand, shape: _Shape, name: str = "") -> int:
        return self.op("RESHAPE", shape, x, _integers(shape), name=name)

    def transposed(self, x: int, order: Sequence[int]) -> int:
        return self.op("TRANSPOSE", [self.shapes[x][axis] for axis in order], x, _integers(order))

    def mean(self, x: int, axes: Sequence[int]) -> int:
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shapes[x])]
        return self.op("MEAN", shape, x, _integers(axes), KeepDims=True)

    def finish(self, source: int, result: int) -> bytes:
        codes = []
        for kind in self._kinds:  # older runtimes read the first of these fields, and newer ones the second
            code = getattr(tflite.BuiltinOperator, kind)
            fields = {"DeprecatedBuiltinCode": code, "BuiltinCode": code, "Version": _VERSIONS.get(kind, 1)}
            codes.append(self._table("OperatorCode", **fields))
        ends = {"Inputs": _integers([source]), "Outputs": _integers([result])}
        graph = self._table("SubGraph", Tensors=self._tensors, Operators=self._operators, Name="main", **ends)
        parts = {"OperatorCodes": codes, "Subgraphs": [graph], "Buffers": self._buffers}
        model = self._table("Model", Version=_SCHEMA_VERSION, Description="nnlm", **parts)
        self._builder.Finish(model, b"TFL3")
        return bytes(self._builder.Output())


def _filtered(file: _File, x: int, kernel: HostArray, dilation: int, frames: int) -> int:
    """Filter each channel of [1, width, time] to so many frames. TFLite takes it as [1, time, 1, width]."""
    _, width, time = file.shapes[x]
    image = file.reshaped(file.transposed(x, [0, 2, 1]), [1, time, 1, width])
    options = {"Padding": tflite.Padding.VALID, "StrideW": 1, "StrideH": 1, "DepthMultiplier": 1}
    operands = image, kernel.T[None], np.zeros(width)
    image = file.op(
        "DEPTHWISE_CONV_2D", [1, frames, 1, width], *operands, DilationHFactor=dilation, **options
    )
    return file.transposed(file.reshaped(image, [1, frames, width]), [0, 2, 1])


def _standardized(file: _File, x: int, epsilon: float) -> int:
    """Give the last axis a mean of 0 and a variance of 1."""
    shape = file.shapes[x]
    last, narrow = [len(shape) - 1], [*shape[:-1], 1]
    centered = file.op("SUB", shape, x, file.mean(x, last))
    variance = file.mean(file.op("MUL", shape, centered, centered), last)
    scale = file.op("RSQRT", narrow, file.op("ADD", narrow, variance, np.array(epsilon)))
    return file.op("MUL", shape, centered, scale)


def _translated(file: _File, node: Any, operands: list[Any], shape: _Shape) -> _Operand:
    """Add what stands for an ONNX node, as the layers use it, and return its result."""
    kind, (x, *others) = node.op_type, operands
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    if kind in _ALIKE:
        return file.op(_ALIKE[kind], shape, *operands)
    match kind:
        case "Identity" | "Reshape":
            return file.reshaped(x, shape, node.output[0] if kind == "Identity" else "")
        case "Transpose":
            order = attributes.get("perm", range(len(shape))[::-1])
            return file.transposed(x, order) if isinstance(x, int) else x.transpose(order)
        case "Concat":
            return file.op("CONCATENATION", shape, *operands, Axis=attributes["axis"])
        case "Slice" if others[3] == 1:
            (start,), _, (axis,), _ = others
            begin = np.zeros(len(shape), np.int32)
            begin[axis] = start % file.shapes[x][axis]
            return file.op("SLICE", shape, x, begin, _integers(shape))
        case "MatMul" if not isinstance(matrix := others[0], int):
            rows, bias = [int(np.prod(shape[:-1])), shape[-1]], np.zeros(shape[-1])
            return file.reshaped(file.op("FULLY_CONNECTED", rows, x, matrix.T, bias), shape)
        case "Conv" if attributes.get("group") == shape[1] and not any(attributes.get("pads", ())):
            return _filtered(file, x, others[0], attributes.get("dilations", [1])[0], shape[2])
        case "ReduceMean":
            return file.mean(x, attributes["axes"])
        case "LayerNormalization":
            gain, bias = others
            scaled = file.op("MUL", shape, _standardized(file, x, attributes["epsilon"]), gain)
            return file.op("ADD", shape, scaled, bias)
        case "Softmax":
            return file.op("SOFTMAX", shape, x, Beta=1.0)
        case "LogSoftmax":
            return file.op("LOG_SOFTMAX", shape, x)
    raise UnknownOperator(kind)


def from_onnx(model: bytes) -> bytes:
    """Translate a graph with one input and one output."""
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model)).graph
    described = [*graph.input, *graph.value_info, *graph.output]
    shapes = {each.name: [side.dim_value for side in each.type.tensor_type.shape.dim] for each in described}
    file, source = _File(), graph.input[0].name
    values = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    values[source] = file.tensor(shapes[source], source)
    for node in graph.node:
        name, operands = node.output[0], [values[name] for name in node.input]
        values[name] = _translated(file, node, operands, shapes.get(name, []))
    return file.finish(values[source], values[graph.output[0].name])
