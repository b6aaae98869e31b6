"""The elements of a tensor's storage, as a traced value that strided views read and write.

Every PyTorch view is a shape, strides and an offset into a storage. So no view operator needs a
lowering, and an in-place operation on one view is visible through all others.
"""

from torch import Tensor

from adaptnet.compiler.graph import LoweringError, View
from adaptnet.compiler.tracing.axes import AxisOverflowError, locate_strided_view
from adaptnet.compiler.tracing.values import Value, create_blank, update_region


def is_whole_storage(tensor: Tensor) -> bool:
    """Return whether `tensor` has each element of its storage exactly once."""
    expected_stride = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected_stride:
            return False
        expected_stride *= size
    return expected_stride * tensor.itemsize == tensor.untyped_storage().nbytes()


class TracedStorage:
    def __init__(self, tensor: Tensor, value: Value) -> None:
        if not is_whole_storage(tensor):
            raise LoweringError("it has a tensor that is a part of another one")
        self._dtype = tensor.dtype
        self._replace(tensor, value)

    def _replace(self, tensor: Tensor, value: Value) -> None:
        strides = tensor.stride()
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        # In memory order, with one axis in each dimension.
        self._elements = value.with_dims((axis,) for dim in order for axis in value.dims[dim])
        self._values = {(tensor.shape, strides, 0): value}

    def read(self, tensor: Tensor) -> Value:
        if tensor.dtype != self._dtype:
            raise LoweringError("it reinterprets a tensor's bits")
        key = (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        if key not in self._values:
            _, region = self._locate(tensor)
            view: View = region.view.compose(self._elements.view)
            self._values[key] = region.with_view(view)
        return self._values[key]

    def write(self, tensor: Tensor, value: Value) -> None:
        if is_whole_storage(tensor):
            self._replace(tensor, value)
        else:
            blank, region = self._locate(tensor)
            self._elements, self._values = update_region(self._elements, blank, region, value), {}

    def _locate(self, tensor: Tensor) -> tuple[Value, Value]:
        """Return a blank for the storage's elements, and the view of it that `tensor` is."""
        while True:
            layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
            try:
                dims, offsets = locate_strided_view(self._elements.space, *layout)
            except AxisOverflowError as error:
                index, axes = error.args[0], self._elements.dims
                grouped = (*axes[: index - 1], axes[index - 1] + axes[index], *axes[index + 1 :])
                self._elements = self._elements.with_dims(grouped).merge_axes(index - 1)
            else:
                blank = create_blank(self._elements)
                return blank, Value(blank.builder, blank.node, dims, offsets)
