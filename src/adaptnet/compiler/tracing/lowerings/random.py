"""The hash from which random numbers are drawn."""

from adaptnet.compiler.graph import INT
from adaptnet.compiler.tracing.lowerings.registry import register
from adaptnet.compiler.tracing.values import Value, apply_binary, map_elements


@register("adaptnet.mix_bits.default")
def _mix_bits(keys: Value, bit_count: int) -> Value:
    bits = map_elements("mix_bits", INT, keys)
    return bits if bit_count == 32 else apply_binary("shift_right", bits, 32 - bit_count)
