"""Checks whether a built-in network's custom activation and loss can share one trace for all sizes.

Each is traced alone at every size that it runs with, which is far quicker than the whole network.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from adaptnet.backends.native.errors import convert_to_lowering_error
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.graph import LoweringError, Symbol, get_shape_key
from adaptnet.compiler.passes.chunking import assign_phases, can_resize_symbol
from adaptnet.compiler.tracing.tracer import VIOLATION, trace_function
from adaptnet.data.source import iterate_blocks
from adaptnet.models.activations import resolve_activation
from adaptnet.models.losses import CustomLoss

RESIZED_ROW_COUNT = 23  # to trace at, where a schedule serves any number of rows


def is_size_independent(spec: TrainingSpec, markers: Sequence[Symbol]) -> bool:
    """Return whether the custom functions have one graph at the real sizes and the `markers`."""
    model, dataset = spec.config.model, spec.dataset
    block = next(iterate_blocks(len(dataset.splits["train"]), max(spec.network.widths)))
    structures: list[set[Hashable]] = []

    def trace(
        key: Hashable,
        function: Callable[..., Tensor],
        shape: tuple[int, int],
        symbols: Sequence[Symbol],
    ) -> Hashable:
        compute = partial(_get_structure, function, shape, dataset.dtype, symbols)
        return dataset.get_cached((key, shape, *symbols, spec.loss, model.activation), compute)

    if model.custom_code_paths and model.hidden_widths:
        module = resolve_activation(model).create_module()
        if [*module.parameters(), *module.buffers()]:
            return False
        for is_training, row_counts in ((True, spec.batch_sizes), (False, spec.batch_sizes[:1])):
            shapes = [(RESIZED_ROW_COUNT, int(marker)) for marker in markers]
            shapes += [(count, width) for count in row_counts for width in model.hidden_widths]
            module.train(is_training)
            structures.append(
                {trace(is_training, module, x, [Symbol(x[1], "width")]) for x in shapes}
            )
    if isinstance(spec.loss, CustomLoss):
        if spec.task.head == "softmax":  # Class indices are checked at run time.
            return False

        def compute_loss(z: Tensor) -> Tensor:
            return spec.loss(z, z.detach().sin()).reshape(len(z), -1).mean(1)

        # With the markers, the graph differs if the loss divides by a constant that equals one.
        cases = [(RESIZED_ROW_COUNT, markers), *((n, ()) for n in (*spec.batch_sizes, block.stop))]
        structures.append(
            {trace("loss", compute_loss, (n, spec.task.output_count), x) for n, x in cases}
        )
    return all(len(distinct) == 1 and None not in distinct for distinct in structures)


def _get_structure(
    function: Callable[..., Tensor],
    shape: tuple[int, int],
    dtype: torch.dtype,
    markers: Sequence[Symbol],
) -> Hashable:
    """Describe the graph of `function` and its gradient. None if it cannot be resized."""
    z = torch.full(shape, 0.5, dtype=dtype, requires_grad=True)
    is_any_width = shape[1] in markers
    inputs = {"z": z, "gradient": torch.ones(shape if is_any_width else shape[0], dtype=dtype)}

    def compute() -> dict[str, Tensor]:
        with torch.enable_grad():
            value = function(z.clone())
            total = (value * inputs["gradient"]).sum()
        return {"value": value, "z's gradient": torch.autograd.grad(total, z)[0]}

    try:
        with convert_to_lowering_error():  # The function may reject these sizes or values.
            graph = trace_function(compute, inputs, dtype, batched=inputs, marker_symbols=markers)
    except LoweringError:
        return None
    if VIOLATION in graph.outputs or not (
        assign_phases(graph) and can_resize_symbol(graph, "width")
    ):
        return None
    indices = {node: index for index, node in enumerate(graph.nodes)}
    return tuple(
        (
            (node.op, node.dtype, get_shape_key(node.space), indices.get(node.base or node)),
            node.attribute.tobytes() if node.op == "array" else node.attribute,
            *((indices[view.node], *view[1:]) for view in node.inputs),
        )
        for node in graph.nodes
    )
