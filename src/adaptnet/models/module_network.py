"""A module that contains custom code, as a network for autograd."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from adaptnet.errors import UserError
from adaptnet.models.network import Network
from adaptnet.models.randomness import seed_global_generators
from adaptnet.models.state.tracker import Snapshot, StateTracker, Variable, list_differences
from adaptnet.models.weight_layout import flatten_module, get_named_tensors

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class ModuleNetwork(Network):
    def __init__(
        self,
        module_factory: Callable[[int], nn.Module],
        custom_code: Mapping[str, Any],
        n_in: int,
        pack_key: Hashable,
        label: str,
        is_built_in: bool = False,
    ) -> None:
        """Build the module with seed 0, and flatten it.

        Args:
            module_factory: Creates a job's module from its seed, and may use the global generators.
            custom_code: The custom functions and classes that the module uses, by config key.
            is_built_in: Whether the module is that of an `MLP`.
        """
        self._module_factory, self.custom_code = module_factory, custom_code
        self.pack_key, self.label, self._is_built_in = pack_key, label, is_built_in
        with seed_global_generators(0), (tracker := StateTracker(custom_code)).preserve():
            template = module_factory(0)
            self.constructor_changes = tracker.list_changes()  # to globals
        super().__init__(flatten_module(template))
        if not self.trainable_size:
            raise UserError(f"The model {label} has no parameters to train.")

        self._shared_tensor_names: list[str] = []
        self._template_attributes: Snapshot | None = None  # None if builds cannot differ
        # By seed, the Python attributes whose values differ from the template's.
        self._varying_attributes: dict[int, list[Variable]] = {}
        if not is_built_in or any(isinstance(code, type) for code in custom_code.values()):
            self._template_attributes = self._capture_attributes(template)
            self._compare_builds(template, self.build_initial_module(0))
        # Whether a job's seed determines its module's attributes.
        self.is_reproducible = not (self.constructor_changes or self._varying_attributes.get(0))

        self.has_batch_norm = any(isinstance(layer, _BATCH_NORMS) for layer in template.modules())
        all_names = dict(template.named_parameters(remove_duplicate=False))
        all_names.update(template.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
        self.has_tied_tensors = len(all_names) > len(self.slots)
        parameters = list(template.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        self.parameter_count, self.max_layer_size = sum(sizes), max(sizes)
        # An estimate: in the usual layers, a parameter's first dimension is an output width.
        self.widths = [n_in, *(len(parameter) for parameter in parameters if parameter.ndim)]

    def _compare_builds(self, template: nn.Module, duplicate: nn.Module) -> None:
        self._compare_attributes(duplicate, seed=0)
        others = get_named_tensors(duplicate)
        self._shared_tensor_names = [
            name
            for name, tensor in get_named_tensors(template).items()
            if name in others and others[name].data_ptr() == tensor.data_ptr()
        ]

    def construct_module(self, seed: int) -> nn.Module:
        """Create a job's module, without seeding or restoring the global generators."""
        module = self._module_factory(seed)
        for name in self._shared_tensor_names:  # such as nn.Parameter(GLOBAL_TENSOR)
            owner_name, _, tensor_name = name.rpartition(".")
            tensor = getattr(owner := module.get_submodule(owner_name), tensor_name)
            if isinstance(tensor, nn.Parameter):
                tensor.data = tensor.data.clone()
            else:
                setattr(owner, tensor_name, tensor.clone())
        return module

    def build_initial_module(self, seed: int) -> nn.Module:
        """Create the module that a job with `seed` starts from, and change no global state."""
        with seed_global_generators(seed):
            if not self.constructor_changes:
                return self.construct_module(seed)
            with StateTracker(self.custom_code).preserve():
                return self.construct_module(seed)

    def set_training(self, module: nn.Module) -> nn.Module:
        """Call `module.train()`. A built-in network's frozen norms keep their statistics."""
        module.train()
        for layer in module.modules() if self._is_built_in else ():
            if isinstance(layer, nn.BatchNorm1d) and not layer.weight.requires_grad:
                layer.eval()
        return module

    def _capture_attributes(self, module: nn.Module) -> Snapshot:
        tracker = StateTracker(self.custom_code, {"model": module})
        return {key: entry for key, entry in tracker.baseline.items() if not tracker.is_global(key)}

    def _compare_attributes(self, module: nn.Module, seed: int) -> None:
        if self._template_attributes is not None and seed not in self._varying_attributes:
            attributes = self._capture_attributes(module)
            self._varying_attributes[seed] = list_differences(self._template_attributes, attributes)

    def list_varying_attributes(self, seed: int, dtype: torch.dtype) -> list[Variable]:
        """Return the Python attributes in which a build with `seed` differs from the template."""
        if self._template_attributes is not None and seed not in self._varying_attributes:
            self.create_initial_weights(seed, dtype)
        return self._varying_attributes.get(seed, [])

    def can_store_tensor(self, name: str, tensor: Tensor, dtype: torch.dtype) -> bool:
        """Return whether a vector of `dtype` has a slot that holds `tensor` exactly."""
        slot = self.slots.get(name)
        if slot is None or (slot.shape, slot.dtype) != (tensor.shape, tensor.dtype):
            return False
        return tensor.dtype == dtype or _is_representable(tensor, dtype)

    def create_initial_weights(self, seed: int, dtype: torch.dtype) -> Tensor:
        module = self.build_initial_module(seed)
        self._compare_attributes(module, seed)
        tensors = {name: tensor.detach() for name, tensor in get_named_tensors(module).items()}
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if shapes != {name: slot.shape for name, slot in self.slots.items()}:
            raise UserError(f"The model {self.label} must have the same shapes for every seed.")
        for name, tensor in tensors.items():
            if not _is_representable(tensor, dtype):
                raise UserError(
                    f"The model's {name} holds values that {dtype} cannot represent. Keep it as a "
                    "plain attribute, or use trainer.dtype=float64."
                )
        return self.fill_vector(torch.zeros(self.vector_size, dtype=dtype), tensors)

    def create_module(self, vector: Tensor, seed: int = 0) -> nn.Module:
        module = self.build_initial_module(seed)
        self.load_weights(module, vector)
        return self.set_training(module)

    def create_template_module(self, seed: int) -> nn.Module:
        return self.set_training(self.build_initial_module(seed))

    def from_state_dict(
        self, tensors: Mapping[str, Tensor], seed: int, dtype: torch.dtype
    ) -> Tensor:
        views = self.get_named_views(self.create_initial_weights(seed, dtype)).items()
        non_persistent = {name: view for name, view in views if name not in self.slot_names_by_key}
        return super().from_state_dict({**non_persistent, **tensors}, seed, dtype)


def _is_representable(tensor: Tensor, dtype: torch.dtype) -> bool:
    return not tensor.is_complex() and are_identical(tensor, tensor.to(dtype).to(tensor.dtype))


def are_identical(tensor: Tensor, other: Tensor | None) -> bool:
    if other is None or (other.shape, other.dtype) != (tensor.shape, tensor.dtype):
        return False
    return torch.allclose(tensor, other, rtol=0, atol=0, equal_nan=True)
