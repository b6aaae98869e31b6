"""Serializes a dictionary in the format of `torch.save`, without copying its tensors.

The format is an uncompressed zip archive of a pickle, and of one entry for each storage.
`torch.save` takes several times as long for small tensors, and needs stacked rows in one buffer.
"""

import functools
import io
import pickle
import struct
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adaptnet.models.network import Network
from adaptnet.storage.files import Chunk, Record

_STORAGE_NAMES = {
    torch.float32: "FloatStorage",
    torch.float64: "DoubleStorage",
    torch.int64: "LongStorage",
}
_PRIMITIVE_TYPES = {str, int, float, bool, type(None)}
_PICKLE_HEADER = pickle.PROTO + bytes([2])
_ALIGNMENT = 64  # of each entry's data, for `torch.load(mmap=True)`
_MAX_ARCHIVE_BYTES, _MAX_ENTRY_COUNT = 2**32 - 1, 2**16 - 1  # A larger archive needs ZIP64.
# The signature, the version to extract, the date, the CRC, two sizes, and two field lengths.
_LOCAL_HEADER = struct.Struct("<4sH6xH3I2H")
# As above, with the version that wrote it, no extra field, and the local header's offset.
_CENTRAL_HEADER = struct.Struct("<4s2H6xH3IH12xI")
_END_RECORD = struct.Struct("<4s4x2H2I2x")  # two entry counts, and the directory's size and offset
_EXTRA_FIELD_HEADER = struct.Struct("<2sH")
_ZIP_VERSION, _ZIP_DATE = 20, 0x21  # 2.0, and 1980-01-01


@dataclass(frozen=True, eq=False)
class VectorStack:
    """Stands for the named views of stacked `rows`. A short row is padded with zeros."""

    network: Network
    rows: Sequence[Tensor]

    def to_tensors(self) -> dict[str, Tensor]:
        stacked = torch.zeros(len(self.rows), self.network.vector_size, dtype=self.rows[0].dtype)
        for target, row in zip(stacked, self.rows, strict=True):
            target[: len(row)] = row
        return self.network.get_named_views(stacked)


def expand_vector_stacks(record: Record) -> Record:
    """Return `record` with tensors in place of each `VectorStack` among its values."""
    return {key: x.to_tensors() if isinstance(x, VectorStack) else x for key, x in record.items()}


def serialize_archive(record: Record) -> list[Chunk]:
    """Return the archive's bytes in chunks, which may share memory with the tensors in `record`."""
    try:
        pickler = _RecordPickler()
        entries: dict[str, list[Chunk]] = {
            "data.pkl": [_PICKLE_HEADER + pickler.encode_value(record) + pickle.STOP],
            "byteorder": [sys.byteorder.encode()],
            **{f"data/{key}": chunks for key, chunks in enumerate(pickler.storages)},
            "version": [b"3\n"],
        }
        return _build_zip(entries)
    except _UnsupportedContentError:
        buffer = io.BytesIO()
        torch.save(expand_vector_stacks(record), buffer)
        return [buffer.getbuffer()]


def read_archive_matrix(path: str, key: str) -> Record:
    """Read a saved dictionary quickly, by omitting its tensors and skipping the checksums.

    Only the contiguous float64 tensor under `key` is read, as a NumPy array.
    """
    archive = torch.PyTorchFileReader(path)
    record = _InertUnpickler(io.BytesIO(archive.get_record("data.pkl"))).load()
    (_, _, storage_key, *_), _, shape, *_ = record[key]
    values = np.frombuffer(archive.get_record(f"data/{storage_key}"), np.float64)
    return {**record, key: values.reshape(shape)}


class _InertUnpickler(pickle.Unpickler):
    """Imports and calls nothing: each call in the pickle gives the tuple of its arguments."""

    def find_class(self, module: str, name: str) -> Any:
        return lambda *arguments: arguments

    def persistent_load(self, storage_id: Any) -> Any:
        return storage_id


class _UnsupportedContentError(Exception):
    """The record is too large, or holds more than dictionaries of plain tensors and primitives."""


class _RecordPickler:
    """Concatenates pickle opcodes, so that those of a tensor can be cached."""

    def __init__(self) -> None:
        self.storages: list[list[Chunk]] = []  # The index of each is its key.
        self._opcodes_by_tensor: dict[int, bytes] = {}  # Tied tensors share a storage.

    def encode_value(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _PRIMITIVE_TYPES or (kind is list and set(map(type, value)) <= _PRIMITIVE_TYPES):
            return _encode_primitive(value)
        if kind is dict and all(type(key) is str for key in value):
            return _encode_dictionary({key: self.encode_value(x) for key, x in value.items()})
        if kind is VectorStack:
            return self._encode_stack(value)
        if kind is Tensor and not vars(value):
            if id(value) not in self._opcodes_by_tensor:
                self._opcodes_by_tensor[id(value)] = self._encode_tensor(value)
            return self._opcodes_by_tensor[id(value)]
        raise _UnsupportedContentError

    def _encode_tensor(self, tensor: Tensor) -> bytes:
        storage = len(self.storages), tensor.dtype, tensor.numel()
        self.storages.append([_view_bytes(tensor)])
        return _encode_view(storage, 0, tensor.shape, tensor.stride())

    def _encode_stack(self, stack: VectorStack) -> bytes:
        size, row_count, chunks = stack.network.vector_size, len(stack.rows), list[Chunk]()
        for row in stack.rows:
            chunks.append(data := _view_bytes(row.cpu().contiguous()))
            chunks.append(bytes(size * row.itemsize - len(data)))
        storage = len(self.storages), stack.rows[0].dtype, row_count * size
        self.storages.append(chunks)
        return _encode_dictionary(
            {
                name: _encode_view(
                    storage, slot.offset, (row_count, *slot.shape), (size, *slot.strides)
                )
                for name, slot in stack.network.slots.items()
            }
        )


def _view_bytes(tensor: Tensor) -> memoryview:
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad
    if not (is_plain and tensor.dtype in _STORAGE_NAMES and tensor.is_contiguous()):
        raise _UnsupportedContentError
    return tensor.numpy().ravel().view("u1").data


def _encode_primitive(value: Any) -> bytes:
    return pickle.dumps(value, 2)[len(_PICKLE_HEADER) : -len(pickle.STOP)]


_encode_key = functools.lru_cache(maxsize=1024)(_encode_primitive)


def _encode_dictionary(opcodes_by_key: dict[str, bytes]) -> bytes:
    items = b"".join([_encode_key(key) + opcodes for key, opcodes in opcodes_by_key.items()])
    return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS


def _encode_tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _encode_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


@functools.lru_cache(maxsize=1024)
def _encode_view(
    storage: tuple[int, torch.dtype, int],
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> bytes:
    """Encode the call that rebuilds a tensor from `storage`: its key, dtype and element count."""
    key, dtype, element_count = storage
    storage_id = _encode_tuple(
        _encode_primitive("storage"),
        _encode_global("torch", _STORAGE_NAMES[dtype]),
        *map(_encode_primitive, (str(key), "cpu", element_count)),
    )
    arguments = _encode_tuple(
        storage_id + pickle.BINPERSID,
        *map(_encode_primitive, (offset, tuple(shape), strides, False)),  # False: requires_grad
        _encode_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,  # hooks
    )
    return _encode_global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _build_zip(entries: dict[str, list[Chunk]]) -> list[Chunk]:
    output: list[Chunk] = []
    directory, offset = bytearray(), 0
    for name, chunks in entries.items():
        path, size, crc = f"archive/{name}".encode(), sum(map(len, chunks)), 0
        header_size = _LOCAL_HEADER.size + len(path) + _EXTRA_FIELD_HEADER.size
        padding_size = -(offset + header_size) % _ALIGNMENT
        end_offset = offset + header_size + padding_size + size
        if end_offset >= _MAX_ARCHIVE_BYTES or len(entries) >= _MAX_ENTRY_COUNT:
            raise _UnsupportedContentError
        for chunk in chunks:
            crc = zlib.crc32(chunk, crc)
        extra = _EXTRA_FIELD_HEADER.pack(b"FB", padding_size) + bytes(padding_size)
        fields = _ZIP_VERSION, _ZIP_DATE, crc, size, size, len(path)
        output += [_LOCAL_HEADER.pack(b"PK\3\4", *fields, len(extra)) + path + extra, *chunks]
        directory += _CENTRAL_HEADER.pack(b"PK\1\2", _ZIP_VERSION, *fields, offset) + path
        offset = end_offset
    count = len(entries)
    end_record = _END_RECORD.pack(b"PK\5\6", count, count, len(directory), offset)
    return [*output, bytes(directory), end_record]
