"""Builds a function as LLVM IR text. Python's operators on a `Value` emit instructions.

llvmlite's builder takes longer to write a kernel than LLVM takes to compile it. A kernel's text is
also its cache key, so it is generated in every run.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

BOOL, INT32, INT64, FLOAT32, FLOAT64 = "i1", "i32", "i64", "float", "double"
BYTES_PER_ELEMENT = {INT32: 4, INT64: 8, FLOAT32: 4, FLOAT64: 8}
_TYPES = {"float32": FLOAT32, "float64": FLOAT64, "int32": INT32, "uint32": INT32, "int64": INT64}
ELEMENT_TYPES = {np.dtype(name): element_type for name, element_type in _TYPES.items()}
PLACEHOLDER_NAME = "kernel"  # The JIT compiler replaces this with a unique name.


def _format_type(element_type: str, lanes: int) -> str:
    return element_type if lanes == 1 else f"<{lanes} x {element_type}>"


def _format_literal(number: float, element_type: str) -> str:
    if element_type not in (FLOAT32, FLOAT64):
        return str(int(number))
    with np.errstate(over="ignore"):
        rounded = float(np.float32(number)) if element_type == FLOAT32 else float(number)
    return f"0x{struct.pack('>d', rounded).hex()}"


def _format_indices(indices: Iterable[int]) -> str:
    return f"<{', '.join(f'i32 {index}' for index in indices)}>"


def _create_operator(
    float_opcode: str, integer_opcode: str, is_reflected: bool = False
) -> Callable[..., "Value"]:
    def emit(value: "Value", other: "Value | float") -> "Value":
        operands = (other, value) if is_reflected else (value, other)
        left, right = broadcast_operands(*operands)
        opcode = float_opcode if left.is_float else integer_opcode
        result_type = BOOL if "cmp" in opcode else left.element_type
        instruction = f"{opcode} {left}, {right.name}"
        return left.builder.emit_value(instruction, result_type, left.lane_count)

    return emit


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. Integers wrap. They compare as signed, and divide as unsigned."""

    builder: "FunctionBuilder"
    name: str
    element_type: str
    lane_count: int = 1

    # `contract` allows a product and a sum to fuse into one instruction.
    __add__ = __radd__ = _create_operator("fadd contract", "add")
    __mul__ = __rmul__ = _create_operator("fmul contract", "mul")
    __sub__ = _create_operator("fsub contract", "sub")
    __rsub__ = _create_operator("fsub contract", "sub", is_reflected=True)
    __truediv__ = _create_operator("fdiv", "")
    __rtruediv__ = _create_operator("fdiv", "", is_reflected=True)
    __and__, __or__, __xor__ = (_create_operator("", name) for name in ("and", "or", "xor"))
    __floordiv__, __mod__ = _create_operator("", "udiv"), _create_operator("", "urem")
    __lshift__, __rshift__ = _create_operator("", "shl"), _create_operator("", "lshr")
    __lt__ = _create_operator("fcmp olt", "icmp slt")
    __le__ = _create_operator("fcmp ole", "icmp sle")
    __gt__ = _create_operator("fcmp ogt", "icmp sgt")
    __ge__ = _create_operator("fcmp oge", "icmp sge")
    compare_equal = _create_operator("fcmp oeq", "icmp eq")
    compare_not_equal = _create_operator("fcmp une", "icmp ne")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __neg__(self) -> "Value":
        if not self.is_float:
            return 0 - self
        return self.builder.emit_value(f"fneg {self}", self.element_type, self.lane_count)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return call_intrinsic("fabs", self)

    @property
    def type(self) -> str:
        return _format_type(self.element_type, self.lane_count)

    @property
    def is_float(self) -> bool:
        return self.element_type in (FLOAT32, FLOAT64)

    def create_constant(self, number: float) -> "Value":
        return self.builder.create_constant(number, self.element_type, self.lane_count)

    def cast_to(self, element_type: str) -> "Value":
        """Convert the numeric value to `element_type`."""
        source = self.element_type
        if element_type == source:
            return self
        if element_type == BOOL:
            return self.compare_not_equal(0)
        if self.is_float and element_type in (INT32, INT64):  # Out of range, it would be poison.
            integer = self._emit_cast("fptosi", element_type)
            return self.builder.emit_value(f"freeze {integer}", element_type, self.lane_count)
        is_wider = source == BOOL or BYTES_PER_ELEMENT[element_type] > BYTES_PER_ELEMENT[source]
        if self.is_float:
            opcode = "fpext" if is_wider else "fptrunc"
        elif element_type in (FLOAT32, FLOAT64):
            opcode = "uitofp" if source == BOOL else "sitofp"
        else:
            opcode = "zext" if is_wider else "trunc"
        return self._emit_cast(opcode, element_type)

    def bitcast_to(self, element_type: str) -> "Value":
        return self._emit_cast("bitcast", element_type)

    def _emit_cast(self, opcode: str, element_type: str) -> "Value":
        instruction = f"{opcode} {self} to {_format_type(element_type, self.lane_count)}"
        return self.builder.emit_value(instruction, element_type, self.lane_count)

    def extract_lane(self, index: int) -> "Value":
        if self.lane_count == 1:
            return self
        return self.builder.emit_value(f"extractelement {self}, i32 {index}", self.element_type)

    def broadcast(self, lanes: int) -> "Value":
        if lanes == self.lane_count:
            return self
        insert = f"insertelement {_format_type(self.element_type, lanes)} poison, {self}, i32 0"
        vector = self.builder.emit_value(insert, self.element_type, lanes)
        return shuffle_vectors(vector, vector, [0] * lanes)


def broadcast_operands(*operands: Value | float) -> list[Value]:
    """Broadcast `operands` to the widest `Value`. A Python number also takes its element type."""
    widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lane_count)
    return [
        x.broadcast(widest.lane_count) if isinstance(x, Value) else widest.create_constant(x)
        for x in operands
    ]


def where(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    first, second = broadcast_operands(if_true, if_false)
    lanes = max(condition.lane_count, first.lane_count)
    operands = ", ".join(str(value.broadcast(lanes)) for value in (condition, first, second))
    return first.builder.emit_value(f"select {operands}", first.element_type, lanes)


def clamp_max(value: Value, limit: Value | float) -> Value:
    """Return the minimum of the two. A NaN `value` propagates."""
    return where(value > limit, limit, value)


def clamp_min(value: Value, limit: Value | float) -> Value:
    return where(value < limit, limit, value)


def call_intrinsic(name: str, *operands: Value | float) -> Value:
    first, *_ = values = broadcast_operands(*operands)
    vector = f"v{first.lane_count}" if first.lane_count > 1 else ""
    callee = f"{first.type} @llvm.{name}.{vector}f{8 * BYTES_PER_ELEMENT[first.element_type]}"
    first.builder.declare_function(f"{callee}({', '.join(value.type for value in values)})")
    call = f"call {callee}({', '.join(map(str, values))})"
    return first.builder.emit_value(call, first.element_type, first.lane_count)


def multiply_add(left: Value | float, right: Value | float, addend: Value | float) -> Value:
    return call_intrinsic("fmuladd", left, right, addend)


def shuffle_vectors(first: Value, second: Value, indices: Sequence[int]) -> Value:
    """Select the lanes at `indices` in the concatenation of `first` and `second`."""
    mask = f"{_format_type(INT32, len(indices))} {_format_indices(indices)}"
    instruction = f"shufflevector {first}, {second}, {mask}"
    return first.builder.emit_value(instruction, first.element_type, len(indices))


def concatenate_vectors(vectors: Sequence[Value]) -> Value:
    """Concatenate `vectors` of one width, whose count is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    left, right = concatenate_vectors(vectors[:half]), concatenate_vectors(vectors[half:])
    if left.lane_count == 1:
        return shuffle_vectors(left.broadcast(2), right.broadcast(2), [0, 2])
    return shuffle_vectors(left, right, range(2 * left.lane_count))


@dataclass(frozen=True)
class Pointer:
    builder: "FunctionBuilder"
    name: str
    element_type: str  # of the pointee
    type: str = "ptr"  # with any address space
    alignment: int = 0  # in bytes; by default that of one element

    def __add__(self, count: Value | int) -> "Pointer":
        if isinstance(count, int) and not count:
            return self
        offset = count if isinstance(count, Value) else f"i64 {count}"
        instruction = f"getelementptr {self.element_type}, {self.type} {self.name}, {offset}"
        name = self.builder.emit_value(instruction, self.type).name
        return Pointer(self.builder, name, self.element_type, self.type)

    def __str__(self) -> str:
        """Format the pointer as the operand of a load or a store."""
        alignment = self.alignment or BYTES_PER_ELEMENT[self.element_type]
        return f"{self.type} {self.name}, align {alignment}"

    def load(self, lanes: int = 1) -> Value:
        instruction = f"load {_format_type(self.element_type, lanes)}, {self}"
        return self.builder.emit_value(instruction, self.element_type, lanes)

    def store(self, value: Value) -> None:
        self.builder.emit_instruction(f"store {value.cast_to(self.element_type)}, {self}")


@dataclass(frozen=True)
class MatrixPointer:
    start: Pointer
    row_stride: Value  # in elements

    def get_row(self, index: Value | int) -> Pointer:
        return self.start + self.row_stride * index


@dataclass
class Loop:
    index: Value
    # The body assigns the next iteration's values. After the loop, these are the final values.
    carried_values: list[Value]
    continue_condition: Value | None = None  # The body assigns this if the loop has no count.


class FunctionBuilder:
    """Builds `void kernel(int64 *arguments, int64 *counters)`, which reads arguments in order."""

    pointer_type = "ptr"  # of an address that is given as an integer

    def __init__(self) -> None:
        self._lines = ["entry:"]
        self._current_block = "entry"
        self._declarations: dict[str, None] = {}
        self._argument_count = 0
        self.counters = Pointer(self, "%counters", INT64)

    def to_source(self) -> str:
        header = f"define void @{PLACEHOLDER_NAME}(ptr %arguments, ptr %counters) nounwind #0 {{"
        # Without these, LLVM splits 512-bit vectors on most Intel CPUs.
        widths = 'attributes #0 = {"prefer-vector-width"="512" "min-legal-vector-width"="512"}'
        return "\n".join([*self._declarations, header, *self._lines, "ret void", "}", widths])

    def declare_function(self, signature: str) -> None:
        self._declarations[f"declare {signature}"] = None

    def emit_instruction(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit_value(self, instruction: str, element_type: str, lanes: int = 1) -> Value:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, name, element_type, lanes)

    def create_constant(self, number: float, element_type: str = INT64, lanes: int = 1) -> Value:
        literal = _format_literal(number, element_type)
        name = literal if lanes == 1 else f"splat ({element_type} {literal})"
        return Value(self, name, element_type, lanes)

    def create_lane_indices(self, lanes: int) -> Value:
        return Value(self, _format_indices(range(lanes)), INT32, lanes)

    def cast_to_pointer(self, integer: Value, element_type: str) -> Pointer:
        name = self.emit_value(f"inttoptr {integer} to {self.pointer_type}", self.pointer_type).name
        return Pointer(self, name, element_type, self.pointer_type)

    def read_integer(self) -> Value:
        self._argument_count += 1
        return (Pointer(self, "%arguments", INT64) + (self._argument_count - 1)).load()

    def read_pointer(self, element_type: str) -> Pointer:
        return self.cast_to_pointer(self.read_integer(), element_type)

    def read_matrix(self, element_type: str) -> MatrixPointer:
        return MatrixPointer(self.read_pointer(element_type), self.read_integer())

    def _start_block(self, label: str) -> None:
        self._current_block = label
        self._lines.append(f"{label}:")

    @staticmethod
    def _format_phi(first: Value, first_block: str, second: Value, second_block: str) -> str:
        return f"phi {first.type} [{first.name}, %{first_block}], [{second.name}, %{second_block}]"

    @contextmanager
    def emit_loop(self, count: Value | None, carried: Sequence[Value] = ()) -> Iterator[Loop]:
        """Emit a do-while loop. Its body runs at least once, so `count` must be positive."""
        preheader, body = self._current_block, f"loop{len(self._lines)}"
        self.emit_instruction(f"br label %{body}")
        self._start_block(body)
        starts, first_line = [self.create_constant(0), *carried], len(self._lines)
        phis = [self.emit_value("", start.element_type, start.lane_count) for start in starts]
        loop = Loop(phis[0], phis[1:])
        yield loop
        ends = [phis[0] + 1, *loop.carried_values]
        condition = loop.continue_condition if count is None else ends[0].compare_not_equal(count)
        for line, (start, end) in enumerate(zip(starts, ends, strict=True), first_line):
            self._lines[line] += self._format_phi(start, preheader, end, self._current_block)
        self.emit_instruction(f"br {condition}, label %{body}, label %after_{body}")
        self._start_block(f"after_{body}")

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        body = f"if{len(self._lines)}"
        self.emit_instruction(f"br {condition}, label %{body}, label %after_{body}")
        self._start_block(body)
        yield
        self.emit_instruction(f"br label %after_{body}")
        self._start_block(f"after_{body}")
