"""A module as the backends hold it: one weight vector, of which its named tensors are views."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor, nn

from adaptnet.errors import UserError
from adaptnet.models.weight_layout import WeightLayout, get_named_tensors


def copy_saved_tensors(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        if name not in saved or saved[name].shape != target.shape:
            raise UserError(
                f"The network's tensor {name} does not match the saved one, so its code has "
                "changed since the run began. Restore the code that it was trained with."
            )
        target.copy_(saved[name])


class Network(ABC):
    """Converts between a module and its weight vector. It holds no weights."""

    pack_key: Hashable  # equal for networks that can share a pack
    label: str  # for display, such as "8-64-64-1 relu"
    parameter_count: int
    widths: list[int]  # of the inputs, and of each layer's output
    max_layer_size: int  # in parameters
    has_tied_tensors = False  # whether a tensor has several names

    def __init__(self, layout: WeightLayout) -> None:
        self.slots, self.slot_names_by_key = layout.slots, layout.slot_names_by_key
        # An optimizer updates the first `trainable_size` elements of the vector.
        self.trainable_size = layout.trainable_offsets[-1]
        self.vector_size = layout.buffer_offsets[-1]

    @abstractmethod
    def create_initial_weights(self, seed: int, dtype: torch.dtype) -> Tensor:
        """Return the vector that a job with `seed` starts from."""

    @abstractmethod
    def create_module(self, vector: Tensor, seed: int = 0) -> nn.Module:
        """Create a module on the CPU, in training mode, with a copy of the weights in `vector`."""

    def create_template_module(self, seed: int) -> nn.Module:
        """Create a module for `functional_call`, which replaces its tensors."""
        return self.create_module(torch.zeros(self.vector_size), seed)

    def get_named_views(self, vector: Tensor) -> dict[str, Tensor]:
        """Return a (..., *shape) view of the (..., size) `vector` for each tensor of the module.

        If `size` is `trainable_size`, return only the trainable parameters.
        """
        # One PyTorch call for each view, since a sweep of small jobs creates thousands.
        *batch_shape, size = vector.shape
        *batch_strides, step = vector.stride()  # `step` is 0 for an expanded scalar.
        start, has_buffers = int(vector.storage_offset()), size == self.vector_size
        return {
            name: vector.as_strided(
                (*batch_shape, *slot.shape),
                (*batch_strides, *[step * stride for stride in slot.strides]),
                start + step * slot.offset,
            )
            for name, slot in self.slots.items()
            if slot.is_trainable or has_buffers
        }

    def get_typed_tensors(self, vector: Tensor) -> dict[str, Tensor]:
        """Return views of the trainable parameters, and copies of the rest in their own dtypes."""
        return {
            name: view if self.slots[name].is_trainable else self._copy_view(name, view)
            for name, view in self.get_named_views(vector).items()
        }

    def _copy_view(self, name: str, view: Tensor) -> Tensor:
        dtype = self.slots[name].dtype or view.dtype
        return view.to(dtype, copy=True, memory_format=torch.contiguous_format)

    @property
    def matrix_names(self) -> list[str]:
        """The names of the trainable weight matrices, in the module's order."""
        trainable = ((name, slot) for name, slot in self.slots.items() if slot.is_trainable)
        return [
            name for name, slot in trainable if name.endswith("weight") and len(slot.shape) == 2
        ]

    def get_weight_matrices(self, vector: Tensor) -> list[Tensor]:
        """Return a (..., n_out, n_in) view for each of `matrix_names`."""
        views = self.get_named_views(vector[..., : self.trainable_size])
        return [views[name] for name in self.matrix_names]

    def state_dict(self, vector: Tensor) -> dict[str, Tensor]:
        """Return the state dict of the module that has the weights in `vector`."""
        views = self.get_named_views(vector.cpu())
        tensors = {name: self._copy_view(name, view) for name, view in views.items()}
        return {key: tensors[name] for key, name in self.slot_names_by_key.items()}

    def from_state_dict(
        self, tensors: Mapping[str, Tensor], seed: int, dtype: torch.dtype
    ) -> Tensor:
        """Return the vector of a state dict. Non-persistent buffers get their initial values."""
        return self.fill_vector(torch.zeros(self.vector_size, dtype=dtype), tensors)

    def fill_vector(self, vector: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """Copy `tensors` into their slots in the (..., size) `vector`, and return `vector`."""
        copy_saved_tensors(self.get_named_views(vector), tensors)
        return vector

    def load_weights(self, module: nn.Module, vector: Tensor) -> None:
        """Copy `vector` into the tensors of a newly created `module`."""
        views = self.get_named_views(vector)
        for name, tensor in get_named_tensors(module).items():
            if name not in views:  # An `MLP` has no slots for a custom activation's parameters.
                continue
            if tensor.is_contiguous():  # In place, since an attribute may be a view of it.
                tensor.data.copy_(views[name])
            else:
                tensor.data = views[name].to(tensor, copy=True)

    def store_weights(self, module: nn.Module, vector: Tensor) -> None:
        """Copy into `vector` each tensor of `module` that still has the shape of its slot."""
        tensors = get_named_tensors(module)
        for name, view in self.get_named_views(vector).items():
            if name in tensors and tensors[name].shape == view.shape:
                view.copy_(tensors[name].detach())
