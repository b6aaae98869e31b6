"""Reads a large uncompressed array of an npz file on threads, straight into its memory."""

import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import cast

import numpy as np
from numpy.lib import format as npy_format
from numpy.lib.npyio import NpzFile

from adaptnet.parallel import map_in_threads

_BLOCK_BYTES = 2**22
_MIN_BLOCK_COUNT = 16
_LOCAL_HEADER = struct.Struct("<26x2H")  # of a zip entry; the lengths of two fields that follow


def read_npz_array(path: Path, file: NpzFile, key: str) -> np.ndarray:
    """Return `file[key]`, where `file` is `np.load(path)`."""
    archive = cast(zipfile.ZipFile, file.zip)
    entry = next((e for e in archive.infolist() if e.filename == f"{key}.npy"), None)
    is_large = entry and entry.file_size >= _MIN_BLOCK_COUNT * _BLOCK_BYTES
    if not entry or not is_large or entry.compress_type != zipfile.ZIP_STORED:
        return file[key]
    with archive.open(entry) as member:
        if npy_format.read_magic(member) != (1, 0):
            return file[key]
        shape, is_fortran_order, dtype = npy_format.read_array_header_1_0(member)
        header_size = member.tell()
    if (
        dtype.kind not in "biuf"
        or header_size + math.prod(shape) * dtype.itemsize != entry.file_size
    ):
        return file[key]

    with path.open("rb") as stream:
        stream.seek(entry.header_offset)
        field_lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        offset = stream.tell() + sum(field_lengths)
    content = np.empty(entry.file_size, np.uint8)

    def read_block(start: int) -> None:
        with path.open("rb") as stream:
            stream.seek(offset + start)
            stream.readinto(content[start : start + _BLOCK_BYTES].data)

    map_in_threads(read_block, range(0, len(content), _BLOCK_BYTES))
    if zlib.crc32(content.data) != entry.CRC:
        raise zipfile.BadZipFile(f"the array {key} has a wrong checksum")
    return content[header_size:].view(dtype).reshape(shape, order="F" if is_fortran_order else "C")
