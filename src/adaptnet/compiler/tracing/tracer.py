"""Records every operator that reaches PyTorch's dispatcher, including those of autograd.

With `decompositions`, this file holds all use of PyTorch's private tracing interfaces. `make_fx`
would do the same job, but it imports dynamo, which takes longer than most sweeps train.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from adaptnet.compiler.graph import (
    BATCH,
    FLOAT64,
    INT,
    Graph,
    LoweringError,
    Node,
    Symbol,
)
from adaptnet.compiler.passes.simplification import simplify_graph
from adaptnet.compiler.tracing import values
from adaptnet.compiler.tracing.builder import GraphBuilder
from adaptnet.compiler.tracing.decompositions import (
    expand_composite,
    get_decomposition,
    is_composite,
)
from adaptnet.compiler.tracing.dtypes import get_graph_dtype
from adaptnet.compiler.tracing.function_mode import FunctionMode
from adaptnet.compiler.tracing.lowerings import LOWERINGS
from adaptnet.compiler.tracing.lowerings.elementwise import maximum
from adaptnet.compiler.tracing.lowerings.registry import Effects, current_effects, require_none
from adaptnet.compiler.tracing.storage import TracedStorage, is_whole_storage
from adaptnet.compiler.tracing.values import MAX_INTEGER, Value

# The input and output that becomes 1 once a run-time check has failed, such as of an index.
VIOLATION = "violation"
VIOLATION_REASON = "an index is out of range, or an argument or a 64-bit integer is invalid"

_ALIASING_OPERATORS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh"}
# These read only the shape and the dtype of their tensor argument.
_CREATION_OPERATORS = {
    *(f"{name}_like" for name in ("zeros", "ones", "full", "empty")),
    *(f"new_{name}" for name in ("zeros", "ones", "full", "empty", "empty_strided")),
    *("is_same_size", "_has_same_storage_numel"),
}
# With 64-bit integers, the results of these are checked to fit in 32 bits.
_OVERFLOWING_OPERATORS = {"mul", "pow", "prod", "cumprod", "add", "sub"}
_META_DEVICE = torch.device("meta")
_PYTHON_READ_REASON = "it reads a tensor's value into Python"
_TORCH_DIRECTORY, _PACKAGE_DIRECTORY = Path(torch.__file__).parent, Path(__file__).parents[2]

_tracing_lock = threading.Lock()  # A dispatch mode sets flags for the whole process.


def trace_function(
    function: Callable[[], Mapping[str, Tensor]],
    inputs: Mapping[str, Tensor],
    dtype: torch.dtype,
    batched: Collection[str] = (),
    stored_as_float: Collection[str] = (),
    marker_symbols: Sequence[Symbol] = (),
    has_checks: bool = True,
) -> Graph:
    """Run `function` once, and return the graph that computes its results from `inputs`.

    Args:
        function: Returns the outputs by name. Any other tensor that it reads is a constant.
        inputs: The tensors that may have other values later. One that is a part of a storage gets
            its own copy.
        dtype: That of the matmuls.
        batched: The inputs whose first dimension is the batch.
        stored_as_float: The inputs whose arrays have `dtype`, whatever their tensors have.
        marker_symbols: Symbols whose traced sizes equal no other size. Each stands for that size
            in every input, and where it is a divisor, as in the backward pass of a mean.
        has_checks: Whether the graph has the output `VIOLATION`, if it has anything to check.

    Raises:
        LoweringError: If an operation is not supported. It names the line that called it.
    """
    tracer = _Tracer(GraphBuilder(get_graph_dtype(dtype)), marker_symbols)
    for name, tensor in sorted(inputs.items(), key=lambda item: not is_whole_storage(item[1])):
        tracer.add_input(name, tensor, name in batched, dtype if name in stored_as_float else None)
    token = current_effects.set(tracer.effects)
    try:
        with _tracing_lock, FunctionMode(tracer.check_export), tracer:
            outputs = function()
    finally:
        current_effects.reset(token)
    if tracer.error:
        raise tracer.error
    return tracer.build_graph(outputs, tracer.effects.violations if has_checks else [])


class _Tracer(TorchDispatchMode):
    """A tensor whose storage is not traced is a constant, and operators on constants just run."""

    def __init__(self, builder: GraphBuilder, marker_symbols: Sequence[Symbol]) -> None:
        super().__init__()
        self._builder, self._markers = builder, {int(s): s for s in marker_symbols}
        self._traced: weakref.WeakKeyDictionary[Any, TracedStorage] = weakref.WeakKeyDictionary()
        # The shape and the strides of each constant that the function has created.
        self._temporaries: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._inputs: dict[str, tuple[Value, Value]] = {}  # as stored, and in the tensor's dtype
        self._decomposed_operator: Any = None  # the outermost one
        self.effects = Effects()
        # The first failure. The function then continues untraced, as it might catch an exception.
        self.error: LoweringError | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping dynamo would import it.

    def add_input(
        self, name: str, tensor: Tensor, is_batched: bool, stored_dtype: torch.dtype | None
    ) -> None:
        if not tensor.numel():
            return
        if self._is_traced(tensor):
            raise LoweringError(f"its tensor {name} shares memory with another one")
        if not is_whole_storage(tensor):
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        shape = [self._markers.get(size, size) for size in tensor.shape]
        if is_batched:
            shape[0] = Symbol(len(tensor), BATCH)
        dtype = get_graph_dtype(stored_dtype or tensor.dtype)
        node = Node("input", dtype, tuple(size for size in shape if size != 1), attribute=name)
        stored = values.create_source(self._builder, node, tuple(shape))
        self._inputs[name] = stored, stored.cast_to(get_graph_dtype(tensor.dtype))
        self._traced[tensor.untyped_storage()] = TracedStorage(tensor, self._inputs[name][1])

    def check_export(self, tensor: Tensor) -> None:
        if not self.error and self._is_traced(tensor):
            self.error = LoweringError(f"{_PYTHON_READ_REASON}{_format_calling_line()}")

    def build_graph(self, tensors: Mapping[str, Tensor], violations: list[Value]) -> Graph:
        results = {name: self._get_value(x) for name, x in tensors.items() if x.numel()}
        if violations:
            flag = values.create_source(
                self._builder, Node("input", INT, (), attribute=VIOLATION), ()
            )
            results[VIOLATION] = functools.reduce(maximum, violations, flag)
        outputs, shapes = {}, {name: stored.shape for name, (stored, _) in self._inputs.items()}
        # An output that overwrites an input comes after every other reader of that input.
        for name, value in sorted(results.items(), key=lambda item: item[0] in self._inputs):
            if name in self._inputs:
                stored, initial = self._inputs[name]
                if value.view == initial.view:
                    continue
                value = values.align_values([value.cast_to(stored.dtype), stored])[0]
            for dim in range(value.ndim):
                value = value.merge_axes(dim)
            if value.node.op == "input":  # Another output may overwrite that input first.
                value = values.map_elements("cast", value.dtype, value)
            node = Node("output", value.dtype, value.space, value.space, (value.view,), name)
            outputs[name], shapes[name] = self._builder.add_node(node), value.shape
        return simplify_graph(Graph(self._builder.nodes, outputs, shapes))

    def _is_traced(self, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.device.type != "cpu":
            raise LoweringError("it has a tensor that is sparse or not on the CPU")
        return tensor.untyped_storage() in self._traced and tensor.numel() > 0

    def _get_value(self, tensor: Tensor) -> Value:
        if storage := self._traced.get(tensor.untyped_storage()):
            return storage.read(tensor)
        dtype = get_graph_dtype(tensor.dtype)
        array = (torch.zeros_like(tensor) if tensor._is_zerotensor() else tensor).numpy(force=True)
        if tensor.dtype == torch.int64 and abs(array).max() > MAX_INTEGER:
            raise LoweringError("it has an integer that needs more than 32 bits")
        return values.create_array(self._builder, array.astype(dtype, copy=False))

    def _set_value(self, tensor: Tensor, value: Value) -> None:
        value = value.cast_to(get_graph_dtype(tensor.dtype))
        sizes = [size for size in tensor.shape if size != 1]
        if [size for size in value.shape if size != 1] == sizes:
            dims = filter(None, value.dims)
            value = value.with_dims(next(dims) if size != 1 else () for size in tensor.shape)
        else:
            value = value.remove_dims(*range(value.ndim - tensor.ndim)).expand(tensor.shape)
            if value.shape != tensor.shape:
                raise NotImplementedError
        if storage := self._traced.get(tensor.untyped_storage()):
            storage.write(tensor, value)
        else:
            self._traced[tensor.untyped_storage()] = TracedStorage(tensor, value)

    def _make_writable(self, tensor: Tensor) -> None:
        """Start to trace the storage of `tensor`, if it is a constant."""
        storage = tensor.untyped_storage()
        if storage not in self._traced:
            whole = tensor.as_strided(*self._get_temporary_layout(tensor), storage_offset=0)
            self._traced[storage] = TracedStorage(whole, self._get_value(whole))

    def _get_temporary_layout(self, tensor: Tensor) -> tuple[torch.Size, tuple[int, ...]]:
        if tensor.untyped_storage() not in self._temporaries:
            raise LoweringError("it modifies a tensor that is neither a parameter nor a buffer")
        return self._temporaries[tensor.untyped_storage()]

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.error:
            try:
                return self._trace_operator(operator, args, kwargs)
            except LoweringError as error:
                self.error = LoweringError(f"{error}{_format_calling_line()}")
            except Exception:  # A variant that the lowering lacks. PyTorch raises for a user's bug.
                name = self._decomposed_operator or operator
                self.error = LoweringError(f"it calls {name}{_format_calling_line()}")
        return operator(*args, **kwargs)

    def _trace_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_composite(operator):  # Autograd expands these, except within a decomposition.
            with self:
                return expand_composite(operator, *args, **kwargs)
        name, is_view, is_in_place, is_random = _classify_operator(operator)
        tensors = _list_tensors([*args, *kwargs.values()])
        # A generator that the function seeds itself gives constants. Any other is Python state.
        if is_random and (kwargs.get("generator") is None or any(map(self._is_traced, tensors))):
            raise LoweringError(f"it draws random numbers in {operator}")
        if kwargs.get("device") == _META_DEVICE or any(x.is_meta for x in tensors):
            return operator(*args, **kwargs)  # Autograd infers a zero gradient's shape this way.
        if is_view or name in _CREATION_OPERATORS or not any(map(self._is_traced, tensors)):
            if is_in_place and args[0].numel():
                self._get_temporary_layout(args[0])
            return self._run_untraced(operator, name, is_view, args, kwargs)
        if name in ("_local_scalar_dense", "equal", "allclose"):
            return self._read_validation_result(operator, name, args)
        if is_in_place:
            if not args[0].numel():
                return operator(*args, **kwargs)
            self._make_writable(args[0])
        if "out" in kwargs:
            return self._write_out_argument(name, *args, **kwargs)
        if name in ("index", "index_put", "_index_put_impl"):
            args = (args[0], self._replace_constant_masks(*args[1:3]), *args[2:])
        if name in LOWERINGS:
            return self._lower_operator(operator, name, args, kwargs)

        outer, self._decomposed_operator = (
            self._decomposed_operator,
            self._decomposed_operator or operator,
        )
        with self:
            if is_in_place:
                results = args[0].copy_(getattr(torch.ops.aten, name)(*args, **kwargs))
            else:
                results = _copy_results(get_decomposition(operator, name)(*args, **kwargs))
        self._decomposed_operator = outer
        return results

    def _write_out_argument(self, name: str, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        with self:
            result = getattr(torch.ops.aten, name)(*args, **kwargs)
            if (result.shape, result.dtype) != (out.shape, out.dtype):
                raise NotImplementedError
            return out.copy_(result)

    def _replace_constant_masks(self, indices: Any, source: Tensor | None = None) -> Any:
        """Return `indices` with integer tensors in place of each constant boolean mask."""
        if source is not None and len(indices) == source.numel() == 1:
            return indices  # This form is vectorized.
        replaced: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool
            is_constant = is_mask and not self._is_traced(index) and index.any()
            replaced += index.nonzero().unbind(1) if is_constant else [index]
        return replaced

    def _read_validation_result(self, operator: Any, name: str, args: Any) -> Any:
        """Let PyTorch's own code branch on a check of its arguments, which then runs each time."""
        caller = next(_iterate_calling_files(skipped=[_PACKAGE_DIRECTORY]))[0]
        is_boolean = name == "_local_scalar_dense" and args[0].dtype == torch.bool
        if not (is_boolean and caller.is_relative_to(_TORCH_DIRECTORY)):
            raise LoweringError(_PYTHON_READ_REASON)
        require_none(self._get_value(args[0]).differs_from(result := operator(*args)))
        return result

    def _run_untraced(self, operator: Any, name: str, is_view: bool, args: Any, kwargs: Any) -> Any:
        results = operator(*args, **kwargs)
        if not is_view or name == "lift_fresh":
            for tensor in _list_tensors([results]):
                if "empty" in name:
                    tensor.zero_()
                self._temporaries.setdefault(
                    tensor.untyped_storage(), (tensor.shape, tensor.stride())
                )
        return results

    def _lower_operator(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors_by_value: dict[Value, Tensor] = {}

        def convert(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return [convert(item) for item in argument]
            if not isinstance(argument, Tensor):
                return argument
            if not argument.numel():
                return None
            value = self._get_value(argument)
            tensors_by_value[value := value.with_dims(value.dims)] = argument
            return value

        arguments = convert(args)
        if name == "div" and type(args[1]) is int and args[1] in self._markers:
            sizes = (self._markers[args[1]],)
            arguments[1] = values.create_count(self._builder, sizes, arguments[0].dtype)
        lowered = LOWERINGS[name](*arguments, **{key: convert(x) for key, x in kwargs.items()})
        while self.effects.assignments:
            argument, value = self.effects.assignments.pop()
            self._make_writable(tensors_by_value[argument])
            self._set_value(tensors_by_value[argument], value)

        results = operator(*args, **kwargs)
        is_single = isinstance(results, Tensor)
        pairs = (
            [(results, lowered)] if is_single else zip(results or (), lowered or (), strict=True)
        )
        for tensor, value in pairs:
            if tensor is not None and tensor.numel():
                if not (self._is_traced(tensor) or is_whole_storage(tensor)):
                    tensor.set_(tensor.clone())  # A reduced loss may keep its terms' storage.
                self._set_value(tensor, value)
        is_counter = name == "add" and not results.ndim
        if name in _OVERFLOWING_OPERATORS and results.dtype == torch.int64 and not is_counter:
            wide = [x.cast_to(FLOAT64) if isinstance(x, Value) else x for x in arguments]
            require_none(abs(LOWERINGS[name](*wide, **kwargs)) > MAX_INTEGER)
        return results


@functools.cache
def _classify_operator(operator: Any) -> tuple[str, bool, bool, bool]:
    """Return its out-of-place name, and whether it is a view, in place, and random."""
    name = operator.overloadpacket.__name__ if operator.namespace == "aten" else str(operator)
    is_view = operator.is_view or name in _ALIASING_OPERATORS
    is_view |= torch.Tag.inplace_view in operator.tags and not name.startswith(("set_", "resize"))
    is_in_place = name.endswith("_") and not is_view
    is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name
    return name[:-1] if is_in_place else name, is_view, is_in_place, is_random


def _list_tensors(arguments: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, list | tuple):
            tensors += _list_tensors(argument)
    return tensors


def _copy_results(result: Any) -> Any:
    """A decomposition may return a view of an argument, which the operator itself would not."""
    if result is NotImplemented:
        raise NotImplementedError
    if isinstance(result, tuple | list):
        return type(result)(map(_copy_results, result))
    return result if result is None else result.clone(memory_format=torch.contiguous_format)


def _iterate_calling_files(skipped: Sequence[Path]) -> Iterator[tuple[Path, int]]:
    """Yield the file and the line of each frame within the trace, from the innermost one."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not trace_function.__code__:
        path = Path(frame.f_code.co_filename)
        if not any(map(path.is_relative_to, skipped)):
            yield path, frame.f_lineno
        frame = frame.f_back


def _format_calling_line() -> str:
    for path, line in _iterate_calling_files(skipped=[_PACKAGE_DIRECTORY, _TORCH_DIRECTORY]):
        return f" at {path.name}, line {line}"
    return ""
