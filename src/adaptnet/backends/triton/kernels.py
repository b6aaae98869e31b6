"""The GPU kernels. One program trains one member for a whole epoch, or predicts with it.

A program processes a batch in chunks of `tiles.rows` examples, and splits every matmul into tiles.
Between layers, activations are stored in a small scratch area that is private to the program and
stays in the cache. Sizes are run-time values, so one compiled kernel serves networks of any depth
and many widths.

`layers` has a row for each dense layer: its inputs, its outputs, and where its weights start. The
weights are an (inputs + 1, outputs) matrix whose last row is the bias.

The scratch area has two (rows, `stride`) slots for each layer. The first holds the layer's output.
The second holds the activation's derivative, which backpropagation replaces with the gradient.
Columns past a layer's width hold zeros.

One thread reads what another wrote, so a barrier follows every stage that stores.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import triton
import triton.language as tl

from adaptnet.backends.triton.codegen import is_interpreter_enabled

# In Triton these are all one type.
Pointer: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor


def _create_interpreter_range(*bounds: Scalar, **hints: object) -> range:
    """Replace `tl.range`, which Triton 3.6's interpreter cannot run with NumPy 2.4."""
    return range(*(b if isinstance(b, int) else b.handle.data.item() for b in bounds))


# The outer loops pass `disable_licm`. Otherwise the compiler computes every stage's addresses
# before the loop, and runs out of registers to hold them.
loop = _create_interpreter_range if is_interpreter_enabled() else tl.range


@dataclass(frozen=True)
class TileSizes:
    """Powers of two. A tile of inputs or outputs is 1 wide, or at least 16."""

    rows: int
    inputs: int
    units: int
    outputs: int  # all of them, since a softmax needs the whole row
    weights: int  # that the optimizer updates at once
    alignment: int  # divides every hidden width, which allows vector loads


@dataclass(frozen=True)
class ForwardConfig:
    """The compile-time constants of a forward pass."""

    tiles: TileSizes
    precision: str  # of the matmuls: bfloat16, or an `input_precision` of `tl.dot`
    activation: Any  # (z,) to (value, derivative)
    is_training: bool = False
    has_dropout: bool = False


@dataclass(frozen=True)
class StepConfig:
    """The compile-time constants of the loss and the update."""

    loss: Any  # (z, target) to (value, derivative), or None for softmax cross-entropy
    update: Any  # (weight, grad, lr, step, *moments, *scalars) to (weight, *moments)
    moment_count: int
    hyperparameter_count: int
    has_row_weights: bool  # whether rows have weights
    should_clip: bool


@triton.jit
def _add_product(total: Tile, left: Tile, right: Tile, FORWARD: tl.constexpr) -> Tile:
    """Return total + left @ right. One row or column would leave the tensor cores idle."""
    if left.shape[1] == 1:
        total += left * right
    elif right.shape[1] == 1:
        total += tl.sum(left * tl.trans(right), 1, keep_dims=True)
    elif left.shape[0] == 1:
        total += tl.sum(tl.trans(left) * right, 0, keep_dims=True)
    elif FORWARD.precision == "bfloat16":
        total = tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16), total)
    else:
        total = tl.dot(left, right, total, input_precision=FORWARD.precision, out_dtype=total.dtype)
    return total


@triton.jit
def _load_layer(layers: Pointer, index: Scalar, ALIGNMENT: tl.constexpr) -> tl.tuple:
    """Return (n_in, n_out, offset). The no-op roundings tell the compiler their alignment."""
    n_in = tl.load(layers + 3 * index)
    n_out = tl.load(layers + 3 * index + 1) // ALIGNMENT * ALIGNMENT
    start = tl.load(layers + 3 * index + 2) // 16 * 16
    return n_in, n_out, start


@triton.jit
def _get_slot(network: tl.tuple, index: Scalar, FORWARD: tl.constexpr) -> Pointer:
    _, _, scratch, stride = network
    return scratch + index * stride * FORWARD.tiles.rows


@triton.jit
def _get_tile(
    slot: Pointer, first: Scalar, COLUMNS: tl.constexpr, FORWARD: tl.constexpr
) -> Pointer:
    """Return a tile's pointers. Slots are stored by tile, so that these offsets are constants."""
    ROWS: tl.constexpr = FORWARD.tiles.rows
    offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return slot + first * ROWS + offsets


@triton.jit
def _load_inputs(
    source: Pointer, first: Scalar, n_in: Scalar, FROM_DATA: tl.constexpr, FORWARD: tl.constexpr
) -> Tile:
    """Load a tile from a slot or, with `FROM_DATA`, from (rows, 1) pointers to examples."""
    if FROM_DATA:
        inputs = first + tl.arange(0, FORWARD.tiles.inputs)[None, :]
        x = tl.load(source + inputs, inputs < n_in, 0.0)
    else:
        x = tl.load(_get_tile(source, first, FORWARD.tiles.units, FORWARD))
    return x


@triton.jit
def _compute_affine(
    source: Pointer,
    matrix: Pointer,
    n_in: Scalar,
    n_out: Scalar,
    units: Tile,
    FROM_DATA: tl.constexpr,
    FORWARD: tl.constexpr,
) -> Tile:
    """Return the (rows, units) tile of x @ W + b."""
    INPUTS: tl.constexpr = FORWARD.tiles.inputs if FROM_DATA else FORWARD.tiles.units
    ROWS: tl.constexpr = FORWARD.tiles.rows
    z = tl.zeros((ROWS, units.shape[1]), matrix.dtype.element_ty)
    for first in loop(0, n_in, INPUTS):
        inputs = first + tl.arange(0, INPUTS)
        mask = (inputs[:, None] < n_in) & (units < n_out)
        weights = tl.load(matrix + inputs[:, None] * n_out + units, mask, 0.0)
        x = _load_inputs(source, first, n_in, FROM_DATA, FORWARD).to(z.dtype)
        z = _add_product(z, x, weights, FORWARD)
    return z + tl.load(matrix + n_in * n_out + units, units < n_out, 0.0)


@triton.jit
def _forward_hidden_layer(
    source: Pointer,
    network: tl.tuple,
    index: Scalar,
    dropout: tl.tuple,
    FROM_DATA: tl.constexpr,
    FORWARD: tl.constexpr,
) -> Scalar:
    """Fill the layer's slots, and return its width."""
    weights, layers, _, _ = network
    UNITS: tl.constexpr = FORWARD.tiles.units
    n_in, n_out, start = _load_layer(layers, index, FORWARD.tiles.alignment)
    values = _get_slot(network, 2 * index, FORWARD)
    derivatives = _get_slot(network, 2 * index + 1, FORWARD)
    for first in loop(0, n_out, UNITS):
        units = first + tl.arange(0, UNITS)[None, :]
        z = _compute_affine(source, weights + start, n_in, n_out, units, FROM_DATA, FORWARD)
        value, derivative = FORWARD.activation((z,))
        if FORWARD.has_dropout:
            position_keys, unit_keys, threshold, scale = dropout  # as in backends/dropout.py
            products = position_keys * tl.load(unit_keys + units, units < n_out, 0)
            mask = tl.where(products >= threshold, scale, 0)
            value, derivative = value * mask, derivative * mask
        tl.store(_get_tile(values, first, UNITS, FORWARD), tl.where(units < n_out, value, 0))
        if FORWARD.is_training:
            pointers = _get_tile(derivatives, first, UNITS, FORWARD)
            tl.store(pointers, tl.where(units < n_out, derivative, 0))
    tl.debug_barrier()
    return n_out


@triton.jit
def _forward(
    x: Pointer, network: tl.tuple, depth: Scalar, dropout: tl.tuple, FORWARD: tl.constexpr
) -> Tile:
    """Return the (rows, outputs) tile for the (rows, 1) pointers to examples in `x`."""
    weights, layers, _, _ = network
    position_keys, unit_keys, threshold, scale = dropout
    unit_offset = _forward_hidden_layer(x, network, 0, dropout, True, FORWARD)
    for index in loop(1, depth, disable_licm=True):
        source = _get_slot(network, 2 * index - 2, FORWARD)
        layer_dropout = (position_keys, unit_keys + unit_offset, threshold, scale)
        unit_offset += _forward_hidden_layer(source, network, index, layer_dropout, False, FORWARD)
    n_in, n_out, start = _load_layer(layers, depth, 1)
    source = _get_slot(network, 2 * depth - 2, FORWARD)
    outputs = tl.arange(0, FORWARD.tiles.outputs)[None, :]
    return _compute_affine(source, weights + start, n_in, n_out, outputs, False, FORWARD)


@triton.jit
def _compute_loss(z: Tile, targets: Pointer, n_out: Scalar, STEP: tl.constexpr) -> tl.tuple:
    """Return the (rows, 1) losses and their (rows, outputs) gradient."""
    outputs = tl.arange(0, z.shape[1])[None, :]
    if STEP.loss is None:
        is_target = outputs == tl.load(targets)
        z = tl.where(outputs < n_out, z, float("-inf"))
        z -= tl.max(z, 1, keep_dims=True)
        exp_z = tl.exp(z)
        total = tl.sum(exp_z, 1, keep_dims=True)
        loss = tl.log(total) - tl.sum(tl.where(is_target, z, 0), 1, keep_dims=True)
        grad = exp_z / total - is_target.to(z.dtype)
    else:
        value, derivative = STEP.loss((z, tl.load(targets + outputs, outputs < n_out, 0.0)))
        loss = tl.sum(tl.where(outputs < n_out, value, 0), 1, keep_dims=True) / n_out
        grad = tl.where(outputs < n_out, derivative, 0) / n_out
    return loss, grad


@triton.jit
def _backward_layer(
    source: Pointer,
    network: tl.tuple,
    index: Scalar,
    grads: Pointer,
    accumulate: Scalar,
    FROM_DATA: tl.constexpr,
    IS_LAST: tl.constexpr,
    FORWARD: tl.constexpr,
) -> None:
    """Compute the gradients of the layer's weights and inputs from the gradient in its slot.

    With `accumulate`, `grads` already holds the sum over the batch's earlier examples. Each of the
    two matmuls has its own loop, since one loop would need the registers for both.
    """
    weights, layers, _, _ = network
    ROWS: tl.constexpr = FORWARD.tiles.rows
    INPUTS: tl.constexpr = FORWARD.tiles.inputs if FROM_DATA else FORWARD.tiles.units
    UNITS: tl.constexpr = FORWARD.tiles.outputs if IS_LAST else FORWARD.tiles.units
    dtype: tl.constexpr = grads.dtype.element_ty
    n_in, n_out, start = _load_layer(layers, index, 1 if IS_LAST else FORWARD.tiles.alignment)
    z_grads = _get_slot(network, 2 * index + 1, FORWARD)

    for first_unit in loop(0, n_out, UNITS, disable_licm=True):
        units = first_unit + tl.arange(0, UNITS)[None, :]
        z_grad = tl.load(_get_tile(z_grads, first_unit, UNITS, FORWARD))
        biases = grads + start + n_in * n_out + units
        bias_grad = tl.sum(z_grad, 0, keep_dims=True)
        bias_grad += tl.load(biases, (units < n_out) & accumulate, 0.0)
        tl.store(biases, bias_grad, units < n_out)
        for first_input in loop(0, n_in, INPUTS):
            inputs = first_input + tl.arange(0, INPUTS)[:, None]
            x = _load_inputs(source, first_input, n_in, FROM_DATA, FORWARD).to(dtype)
            offsets, mask = start + inputs * n_out + units, (inputs < n_in) & (units < n_out)
            grad = _add_product(tl.zeros((INPUTS, UNITS), dtype), tl.trans(x), z_grad, FORWARD)
            tl.store(grads + offsets, grad + tl.load(grads + offsets, mask & accumulate, 0.0), mask)

    if not FROM_DATA:
        for first_input in loop(0, n_in, INPUTS, disable_licm=True):
            inputs = first_input + tl.arange(0, INPUTS)[:, None]
            x_grad = tl.zeros((ROWS, INPUTS), dtype)
            for first_unit in loop(0, n_out, UNITS):
                units = first_unit + tl.arange(0, UNITS)[None, :]
                mask = (inputs < n_in) & (units < n_out)
                matrix = tl.load(weights + start + inputs * n_out + units, mask, 0.0)
                z_grad = tl.load(_get_tile(z_grads, first_unit, UNITS, FORWARD))
                x_grad = _add_product(x_grad, z_grad, tl.trans(matrix), FORWARD)
            slot = _get_slot(network, 2 * index - 1, FORWARD)
            derivatives = _get_tile(slot, first_input, INPUTS, FORWARD)
            tl.store(derivatives, x_grad * tl.load(derivatives))
    tl.debug_barrier()


@triton.jit
def _backward(
    x: Pointer,
    network: tl.tuple,
    depth: Scalar,
    z_grad: Tile,
    grads: Pointer,
    accumulate: Scalar,
    FORWARD: tl.constexpr,
) -> None:
    z_grads = _get_slot(network, 2 * depth + 1, FORWARD)
    tl.store(_get_tile(z_grads, 0, FORWARD.tiles.outputs, FORWARD), z_grad)
    tl.debug_barrier()
    source = _get_slot(network, 2 * depth - 2, FORWARD)
    _backward_layer(source, network, depth, grads, accumulate, False, True, FORWARD)
    for index in loop(depth - 1, 0, -1, disable_licm=True):
        source = _get_slot(network, 2 * index - 2, FORWARD)
        _backward_layer(source, network, index, grads, accumulate, False, False, FORWARD)
    _backward_layer(x, network, 0, grads, accumulate, True, False, FORWARD)


@triton.jit
def _compute_norm(grads: Pointer, size: Scalar, BLOCK: tl.constexpr) -> Scalar:
    squares = tl.zeros((BLOCK,), grads.dtype.element_ty)
    for first in loop(0, size, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        grad = tl.load(grads + offsets, offsets < size, 0.0)
        squares += grad * grad
    return tl.sqrt(tl.sum(squares))


@triton.jit
def _update_weights(
    buffers: tl.tuple,
    size: Scalar,
    grad_factor: Scalar,
    lr: Scalar,
    step: Scalar,
    hyperparameters: Pointer,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    weights, grads, moments, moment_stride = buffers
    HYPERPARAMETER_COUNT: tl.constexpr = STEP.hyperparameter_count
    MOMENT_COUNT: tl.constexpr = STEP.moment_count
    scalars: tl.tuple = ()
    for index in tl.static_range(HYPERPARAMETER_COUNT):
        scalars += (tl.load(hyperparameters + index),)
    for first in loop(0, size, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        mask = offsets < size
        grad = tl.load(grads + offsets, mask, 0.0) * grad_factor
        inputs: tl.tuple = (tl.load(weights + offsets, mask, 0.0), grad, lr, step)
        for index in tl.static_range(MOMENT_COUNT):
            inputs += (tl.load(moments + index * moment_stride + offsets, mask, 0.0),)
        updated = STEP.update(inputs + scalars)
        tl.store(weights + offsets, updated[0], mask)
        for index in tl.static_range(MOMENT_COUNT):
            tl.store(moments + index * moment_stride + offsets, updated[1 + index], mask)
    tl.debug_barrier()


_TRAINING_SIZES = [
    "depth",
    "member_count",
    "row_count",
    "batch_size",
    "unit_count",
    "x_stride",
    "y_stride",
]


@triton.jit(do_not_specialize=_TRAINING_SIZES)
def train_epoch(
    weights: Pointer,  # (M, size)
    grads: Pointer,  # (M, size)
    moments: Pointer,  # (moment_count, M, size)
    size: Scalar,
    layers: Pointer,  # (depth + 1, 3)
    depth: Scalar,
    scratch: Pointer,  # (M, 2 * (depth + 1), rows, stride)
    stride: Scalar,
    x: Pointer,  # (N, x_stride)
    x_stride: Scalar,
    y: Pointer,  # (N, y_stride)
    y_stride: Scalar,
    row_weights: Pointer,  # (N,)
    order: Pointer,  # (M, steps, batch_size) rows of x and y
    row_count: Scalar,  # in an epoch
    batch_size: Scalar,
    position_keys: Pointer,  # (M, batch_size), for dropout
    unit_keys: Pointer,  # (steps, unit_count)
    thresholds: Pointer,  # (M,)
    scales: Pointer,  # (M,)
    unit_count: Scalar,
    rates: Pointer,  # (steps, M)
    steps_taken: Pointer,  # before this epoch
    hyperparameters: Pointer,  # (M, hyperparameter_count + 1): the last is `clip_norm`
    active_mask: Pointer,  # (M,)
    scores: Pointer,  # (M, 3): the mean loss, the last rate and the last gradient's norm
    member_count: Scalar,
    FORWARD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    member = tl.program_id(0).to(tl.int64)
    if tl.load(active_mask + member) == 0:
        return
    ROWS: tl.constexpr = FORWARD.tiles.rows
    dtype: tl.constexpr = weights.dtype.element_ty
    step_count = tl.cdiv(row_count, batch_size)
    weights += member * size
    grads += member * size
    buffers = (weights, grads, moments + member * size, member_count.to(tl.int64) * size)
    network = (weights, layers, scratch + member * (2 * depth + 2) * ROWS * stride, stride)
    order += member * step_count * batch_size
    hyperparameters += member * (STEP.hyperparameter_count + 1)
    _, n_out, _ = _load_layer(layers, depth, 1)
    threshold, scale = tl.load(thresholds + member), tl.load(scales + member)

    losses = tl.zeros((ROWS, 1), dtype)
    for step in loop(step_count, disable_licm=True):
        example_count = tl.minimum(batch_size, row_count - step * batch_size)
        for first in loop(0, example_count, ROWS, disable_licm=True):
            offsets = first + tl.arange(0, ROWS)[:, None]
            # Positions past the batch's end repeat its last example, and are masked.
            is_valid = offsets < example_count
            offsets = tl.minimum(offsets, example_count - 1)
            rows = tl.load(order + step * batch_size + offsets)
            member_keys = tl.load(position_keys + member * batch_size + offsets)
            dropout = (member_keys, unit_keys + step * unit_count, threshold, scale)
            z = _forward(x + rows * x_stride, network, depth, dropout, FORWARD)
            loss, z_grad = _compute_loss(z, y + rows * y_stride, n_out, STEP)
            if STEP.has_row_weights:
                row_weight = tl.load(row_weights + rows)
                loss, z_grad = loss * row_weight, z_grad * row_weight
            losses += tl.where(is_valid, loss, 0)
            z_grad = tl.where(is_valid, z_grad, 0) / example_count
            _backward(x + rows * x_stride, network, depth, z_grad, grads, first > 0, FORWARD)

        grad_factor = tl.full((), 1, dtype)
        if STEP.should_clip:
            norm = _compute_norm(grads, size, FORWARD.tiles.weights)
            max_norm = tl.load(hyperparameters + STEP.hyperparameter_count)
            grad_factor = tl.minimum(max_norm / (norm + 1e-6), 1)
        lr = tl.load(rates + step * member_count.to(tl.int64) + member)
        count = (tl.load(steps_taken) + step + 1).to(dtype)
        _update_weights(
            buffers, size, grad_factor, lr, count, hyperparameters, FORWARD.tiles.weights, STEP
        )

    tl.store(scores + 3 * member, tl.sum(losses) / row_count)
    last_lr = tl.load(rates + (step_count - 1) * member_count.to(tl.int64) + member)
    tl.store(scores + 3 * member + 1, last_lr)
    tl.store(scores + 3 * member + 2, _compute_norm(grads, size, FORWARD.tiles.weights))


@triton.jit(do_not_specialize=["depth", "x_stride", "first_row", "row_count"])
def predict(
    weights: Pointer,  # (M, size)
    size: Scalar,
    layers: Pointer,
    depth: Scalar,
    scratch: Pointer,  # an area for each program
    stride: Scalar,
    x: Pointer,  # (N, x_stride)
    x_stride: Scalar,
    spans: Pointer,  # (M, 2): where each member's rows begin in x, and how many it has
    first_row: Scalar,  # within a span
    row_count: Scalar,
    active_mask: Pointer,  # (M,)
    outputs: Pointer,  # (M, n_out, row_count)
    FORWARD: tl.constexpr,
) -> None:
    """Write `outputs`. The grid's second axis shards one member's rows."""
    member = tl.program_id(0).to(tl.int64)
    if tl.load(active_mask + member) == 0:
        return
    ROWS: tl.constexpr = FORWARD.tiles.rows
    program = member * tl.num_programs(1) + tl.program_id(1)
    scratch += program * (2 * depth + 2) * ROWS * stride
    network = (weights + member * size, layers, scratch, stride)
    span_start, span_length = tl.load(spans + 2 * member), tl.load(spans + 2 * member + 1)
    _, n_out, _ = _load_layer(layers, depth, 1)
    columns = tl.arange(0, FORWARD.tiles.outputs)[None, :]

    for first in loop(
        tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS, disable_licm=True
    ):
        offsets = first + tl.arange(0, ROWS)[:, None]
        rows = span_start + tl.minimum(first_row + offsets, span_length - 1)
        z = _forward(x + rows * x_stride, network, depth, (0, 0, 0, 0), FORWARD)
        mask = (offsets < row_count) & (columns < n_out)
        tl.store(outputs + (member * n_out + columns) * row_count + offsets, z, mask)
        tl.debug_barrier()
