"""Converts Python values to plain data that can be compared with `==` and stored safely.

A scalar encodes as itself, and any other value as a tuple that starts with a tag. A value with no
encoding becomes an `Opaque`, which can be compared and restored in memory, but not stored.
"""

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

type Encoded = Any

SCALAR_TYPES = {type(None), bool, int, float, complex, str}
SEQUENCE_TYPES = (list, tuple, set, frozenset, deque)
MAPPING_TYPES = (dict, OrderedDict, Counter, defaultdict)
# Larger arrays are usually data sets, which would be slow to copy after every epoch.
MAX_ARRAY_BYTES = 2**22

_TYPES_BY_NAME: dict[str, Any] = {
    t.__name__: t for t in (*SEQUENCE_TYPES, *MAPPING_TYPES, int, float)
}
CPU = torch.device("cpu")


class Opaque:
    """An object that is compared by identity, or by value if it is hashable."""

    def __init__(self, value: Any) -> None:
        self.value = value
        is_versioned = isinstance(value, Tensor) and not value.is_inference()
        self._version = value._version if is_versioned else None

    def describe(self) -> str:
        return f"its value of type {type(self.value).__name__}"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Opaque) or type(other.value) is not type(self.value):
            return False
        if other.value is self.value:
            return other._version == self._version
        is_comparable = isinstance(self.value, Hashable) and not isinstance(self.value, Tensor)
        return is_comparable and (other.value == self.value) is True


def find_opaque(encoded: Encoded) -> Opaque | None:
    """Return a part of `encoded` that cannot be stored, if there is one."""
    if isinstance(encoded, Opaque):
        return encoded
    if not isinstance(encoded, tuple | list) or has_only_scalars(encoded):
        return None
    return next((opaque for opaque in map(find_opaque, encoded) if opaque is not None), None)


def has_only_scalars(items: Iterable[Any]) -> bool:
    return SCALAR_TYPES.issuperset(map(type, items))


class Codec:
    """Encodes a registered object as a reference to its path."""

    def __init__(
        self, device: torch.device = CPU, max_array_bytes: float = MAX_ARRAY_BYTES
    ) -> None:
        """Create a codec that decodes CUDA tensors to `device`."""
        self._device, self._max_array_bytes = device, max_array_bytes
        self._paths: dict[int, str] = {}
        self._objects: dict[str, Any] = {}

    def register(self, value: Any, path: str) -> str:
        """Return the path of `value`, which has a suffix if `path` was taken."""
        while path in self._objects:
            path += "'"
        self._paths[id(value)], self._objects[path] = path, value
        return path

    def is_registered(self, value: Any) -> bool:
        return id(value) in self._paths

    def encode(self, value: Any) -> Encoded:
        value_type = type(value)
        if value_type in SCALAR_TYPES:
            return value
        if id(value) in self._paths:
            return "reference", self._paths[id(value)]
        try:
            if value_type in SEQUENCE_TYPES:
                return value_type.__name__, self._encode_all(value), getattr(value, "maxlen", None)
            if value_type in MAPPING_TYPES:
                return self._encode_mapping(value)
            if self.is_registered(value_type):
                return self._encode_instance(value)
        except RecursionError:  # It contains itself.
            return Opaque(value)
        if isinstance(value, Tensor):
            return self._encode_tensor(value)
        if value_type is np.ndarray or isinstance(value, np.generic):
            return self._encode_array(value)
        return self._encode_generator(value) or _encode_torch_function(value) or Opaque(value)

    def _encode_all(self, items: Iterable[Any]) -> list[Encoded]:
        return list(items) if has_only_scalars(items) else [self.encode(item) for item in items]

    def _encode_mapping(self, mapping: dict[Any, Any]) -> Encoded:
        factory: Any = getattr(mapping, "default_factory", None)
        factory_name = factory.__name__ if factory in _TYPES_BY_NAME.values() else None
        keys, values = self._encode_all(mapping), self._encode_all(mapping.values())
        return type(mapping).__name__, keys, values, factory_name

    def _encode_instance(self, instance: Any) -> Encoded:
        """Encode a named tuple or a plain object of a registered class."""
        value_type = type(instance)
        if isinstance(instance, tuple) and hasattr(value_type, "_fields"):
            return "named_tuple", self.encode(value_type), self.encode(tuple(instance))
        is_plain = value_type.__new__ is object.__new__ and not hasattr(value_type, "__slots__")
        if not is_plain or isinstance(instance, nn.Module | torch.optim.Optimizer):
            return Opaque(instance)
        return "instance", self.encode(value_type), self.encode(vars(instance))

    def _encode_tensor(self, tensor: Tensor) -> Encoded:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # It was cached under vmap.
            return Opaque(tensor)
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.nbytes > self._max_array_bytes or tensor.is_meta:
            return Opaque(tensor)
        data = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        text = data.view(-1).view(torch.uint8).numpy().tobytes().decode("latin-1")
        dtype = str(tensor.dtype).removeprefix("torch.")
        is_parameter = isinstance(tensor, nn.Parameter)
        flags = (tensor.is_cuda, is_parameter, tensor.is_leaf and tensor.requires_grad)
        return "tensor", text, dtype, tuple(tensor.shape), flags

    def _encode_array(self, array: Any) -> Encoded:
        if array.dtype.kind not in "biufc" or array.nbytes > self._max_array_bytes:
            return Opaque(array)
        tag = "array" if isinstance(array, np.ndarray) else "numpy_scalar"
        return tag, array.tobytes().decode("latin-1"), array.dtype.str, array.shape

    def _encode_generator(self, value: Any) -> Encoded:
        if type(value) is random.Random:
            return "python_generator", self.encode(value.getstate())
        if isinstance(value, np.random.Generator):
            return "numpy_generator", self.encode(value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return "numpy_random_state", self.encode(value.get_state(legacy=False))
        if isinstance(value, torch.Generator):
            return "torch_generator", self.encode(value.get_state()), value.device.type
        return None

    def decode(self, encoded: Encoded, current: Any = None) -> Any:
        """Return the value of `encoded`, written into `current` if that has the same type."""
        if isinstance(encoded, Opaque):
            return encoded.value
        if not isinstance(encoded, tuple):
            return encoded
        tag, *payload = encoded
        if tag == "reference":
            return self._objects[payload[0]]
        if tag == "torch_function":
            return getattr(sys.modules[payload[0]], payload[1])
        if tag == "named_tuple":
            return tuple.__new__(*map(self.decode, payload))
        if tag == "instance":
            instance = object.__new__(self.decode(payload[0]))
            vars(instance).update(self.decode(payload[1]))
            return instance
        if self.is_registered(current):
            current = None
        if tag == "tensor":
            return self._decode_tensor(current, *payload)
        if tag in ("array", "numpy_scalar"):
            return _decode_array(current, tag, *payload)
        if tag not in _TYPES_BY_NAME:
            return self._decode_generator(current, tag, *payload)
        value_type = _TYPES_BY_NAME[tag]
        current = current if type(current) is value_type else None
        if value_type in MAPPING_TYPES:
            return self._decode_mapping(current, value_type, *payload)
        return self._decode_sequence(current, value_type, *payload)

    def _decode_item(self, encoded: Encoded, current: Any) -> Any:
        """Decode a container's item. Replace an array, which may be aliased, not overwrite it."""
        if isinstance(current, Tensor | np.ndarray):
            return current if self.encode(current) == encoded else self.decode(encoded)
        return self.decode(encoded, current)

    def _decode_sequence(
        self, current: Any, sequence_type: Any, items: list[Encoded], max_length: int | None
    ) -> Any:
        previous = dict(enumerate(current or ()))
        values = [self._decode_item(item, previous.get(i)) for i, item in enumerate(items)]
        if current is None or sequence_type in (tuple, frozenset):
            return deque(values, max_length) if sequence_type is deque else sequence_type(values)
        current.clear()
        (current.update if sequence_type is set else current.extend)(values)
        return current

    def _decode_mapping(
        self,
        current: Any,
        mapping_type: Any,
        keys: list[Encoded],
        values: list[Encoded],
        factory_name: str | None,
    ) -> Any:
        if current is None:
            current = defaultdict(_TYPES_BY_NAME[factory_name]) if factory_name else mapping_type()
        previous = dict(current)
        current.clear()
        for key, value in zip(map(self.decode, keys), values, strict=True):
            current[key] = self._decode_item(value, previous.get(key))
        return current

    def _decode_tensor(
        self, current: Any, text: str, dtype: str, shape: tuple[int, ...], flags: tuple[bool, ...]
    ) -> Tensor:
        is_cuda, is_parameter, requires_grad = flags
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(text.encode("latin-1"), "u1")
        is_writable = isinstance(current, Tensor) and current.is_leaf
        if is_writable and (current.shape, current.dtype) == (tensor.shape, tensor.dtype):
            current.detach().copy_(tensor)
            return current
        tensor = tensor.to(self._device if is_cuda else CPU)
        if is_parameter:
            return nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)

    def _decode_generator(self, current: Any, tag: str, encoded: Encoded, *device: str) -> Any:
        state = self.decode(encoded)
        if tag == "python_generator":
            current = current if isinstance(current, random.Random) else random.Random()
            current.setstate(state)
        elif tag == "numpy_generator":
            if not isinstance(current, np.random.Generator):
                current = np.random.Generator(getattr(np.random, state["bit_generator"])())
            current.bit_generator.state = state
        elif tag == "numpy_random_state":
            if not isinstance(current, np.random.RandomState):
                current = np.random.RandomState()
            current.set_state(state)
        else:
            if not isinstance(current, torch.Generator):
                current = torch.Generator(self._device if device == ("cuda",) else CPU)
            if (current.device.type,) == device:  # Each device type has its own algorithm.
                current.set_state(state)
        return current


def _encode_torch_function(value: Any) -> Encoded:
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not isinstance(module, str) or not isinstance(name, str) or not callable(value):
        return None
    is_importable = getattr(sys.modules.get(module), name, None) is value
    is_torch = module.partition(".")[0] == "torch"
    return ("torch_function", module, name) if is_importable and is_torch else None


def _decode_array(current: Any, tag: str, text: str, dtype: str, shape: tuple[int, ...]) -> Any:
    array = np.frombuffer(text.encode("latin-1"), dtype).reshape(shape).copy()
    if tag == "numpy_scalar":
        return array[()]
    is_writable = isinstance(current, np.ndarray) and current.flags.writeable
    if is_writable and (current.shape, current.dtype) == (array.shape, array.dtype):
        current[...] = array
        return current
    return array
