"""Kernels that shuffle rows, and that gather rows into columns."""

from dataclasses import dataclass

from adaptnet.compiler import hashing
from adaptnet.compiler.codegen import llvm_ir as ir
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.llvm_ir import INT32, INT64, FunctionBuilder, Value
from adaptnet.compiler.codegen.target import CpuTarget

_GROUP_BYTES = 16  # Shuffles are cheap within each 128 bits of a vector.


@dataclass(frozen=True)
class GatherTransposeKernel:
    """out[j, i] = source[rows[first + i], j], for `group_size` of the source's columns at a time.

    Arguments: the vectors in a row of `out`, the source's width, `source`, `out`, `rows`, and a
    limit. `first` is `Counter.ROW`, clamped to that limit.
    """

    element_type: str
    group_size: int  # a power of two, at most the source's width and `_GROUP_BYTES`

    @classmethod
    def from_width(cls, element_type: str, width: int) -> "GatherTransposeKernel":
        group_size = _GROUP_BYTES // ir.BYTES_PER_ELEMENT[element_type]
        return cls(element_type, group_size if width >= group_size else 1)

    def emit_ir(self, builder: FunctionBuilder, target: CpuTarget) -> None:
        lanes, size = target.get_lane_count(self.element_type), self.group_size
        vector_count, width = builder.read_integer(), builder.read_integer()
        source, out = builder.read_matrix(self.element_type), builder.read_matrix(self.element_type)
        rows, limit = builder.read_pointer(INT32), builder.read_integer()
        rows += ir.clamp_max((builder.counters + Counter.ROW).load(), limit)
        group_count = (width + (size - 1)) >> (size.bit_length() - 1)

        with builder.emit_loop(vector_count) as vectors:
            offset = vectors.index * lanes
            indices = ((rows + offset + i).load().cast_to(INT64) for i in range(lanes))
            source_rows = [source.get_row(index) for index in indices]
            with builder.emit_loop(group_count) as groups:
                # The last group overlaps the previous one, so that it ends within the row.
                column = ir.clamp_max(groups.index * size, width - size)
                parts = [(row + column).load(size) for row in source_rows]
                block = [ir.concatenate_vectors(parts[i::size]) for i in range(size)]
                for i, vector in enumerate(_transpose_in_groups(block)):
                    (out.get_row(column + i) + offset).store(vector)


def _transpose_in_groups(block: list[Value]) -> list[Value]:
    """Transpose each of the n × n squares that the n vectors of `block` hold side by side."""
    size, lanes, half = len(block), block[0].lane_count, len(block) // 2
    masks = [  # These interleave the low halves, and the high halves, of two vectors' groups.
        [i - i % size + start + i % size // 2 + lanes * (i % 2) for i in range(lanes)]
        for start in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        pairs = zip(block[:half], block[half:], strict=True)
        block = [ir.shuffle_vectors(*pair, mask) for pair in pairs for mask in masks]
    return block


@dataclass(frozen=True)
class ShuffleRowsKernel:
    """Fills `out` with `order`, permuted for the epoch `Counter.EPOCH`.

    Arguments: the row count, its `get_shuffle_bit_count`, `order`, and `out`, which has one spare
    element.
    """

    def emit_ir(self, builder: FunctionBuilder, target: CpuTarget) -> None:
        lanes = target.get_lane_count(INT32)
        row_count, bits = builder.read_integer(), builder.read_integer()
        order, out = builder.read_pointer(INT32), builder.read_pointer(INT32)
        epoch = (builder.counters + Counter.EPOCH).load().cast_to(INT32)
        keys = [key.broadcast(lanes) for key in hashing.compute_shuffle_keys(epoch)]
        span = builder.create_constant(1) << bits
        mask, shift = (value.cast_to(INT32).broadcast(lanes) for value in (span - 1, bits >> 1))
        last_row = (row_count - 1).cast_to(INT32).broadcast(lanes)
        vector_count = span >> (lanes.bit_length() - 1)

        with builder.emit_loop(vector_count, [builder.create_constant(0)]) as vectors:
            indices = builder.create_lane_indices(lanes) + (vectors.index * lanes).cast_to(INT32)
            permuted = hashing.permute_index(indices, keys, mask, shift)
            clamped = ir.clamp_max(permuted, last_row)
            (length,) = vectors.carried_values
            for lane in range(lanes):  # Branch-free: the next store overwrites an invalid row.
                (out + length).store((order + clamped.extract_lane(lane).cast_to(INT64)).load())
                length += (permuted.extract_lane(lane).cast_to(INT64) < row_count).cast_to(INT64)
            vectors.carried_values = [length]
