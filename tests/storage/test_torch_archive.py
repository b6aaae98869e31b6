"""Compares the archives with those of `torch.save`, through `torch.load`."""

import io
import zipfile

import pytest
import torch

from adaptnet.config import ModelConfig
from adaptnet.models.mlp import MLP
from adaptnet.storage import torch_archive
from adaptnet.storage.torch_archive import VectorStack, expand_vector_stacks, serialize_archive


def create_record():
    network = MLP(ModelConfig(name="mlp", width=5, depth=2, norm="batch"), 3, 2)
    rows = [torch.randn(network.vector_size), torch.randn(network.trainable_size)]
    tied = torch.randn(4, 3, dtype=torch.float64)
    return {
        "primitives": [None, True, -3, 2**70, float("inf"), "größe", "größe"],
        "text": "x" * 300,
        "stack": VectorStack(network, rows),
        "state_dict": {"first": tied, "second": tied, "count": torch.tensor(7)},
        "row": torch.randn(5, 4)[2],
        "empty": torch.zeros(0, 4),
        "nothing": {},
    }


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key, value in expected.items():
            assert_equal(actual[key], value)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    else:
        assert actual == expected


@pytest.mark.parametrize("mmap", [False, True])
def test_plain_record_loads_without_torch_save(monkeypatch, tmp_path, mmap):
    record, path = create_record(), tmp_path / "record.pt"
    monkeypatch.delattr(torch, "save")
    path.write_bytes(b"".join(serialize_archive(record)))
    assert zipfile.ZipFile(path).testzip() is None
    loaded = torch.load(path, weights_only=True, mmap=mmap)
    assert_equal(loaded, expand_vector_stacks(record))
    first, second, _ = loaded["state_dict"].values()
    assert first.data_ptr() == second.data_ptr()
    assert first.data_ptr() % 64 == 0


@pytest.mark.parametrize(
    "value",
    [
        torch.ones(2, 3).T,
        torch.ones(2, dtype=torch.bfloat16),
        torch.nn.Parameter(torch.ones(2)),
        {0: torch.ones(2)},
        (1, 2),
    ],
)
def test_other_values_load_too(value):
    record = create_record() | {"value": value}
    loaded = torch.load(io.BytesIO(b"".join(serialize_archive(record))), weights_only=True)
    assert_equal(loaded, expand_vector_stacks(record))


def test_archive_past_the_zip_limit_is_written_by_pytorch(monkeypatch):
    monkeypatch.setattr(torch_archive, "_MAX_ARCHIVE_BYTES", 1000)
    record = create_record()
    (chunk,) = serialize_archive(record)
    assert_equal(torch.load(io.BytesIO(chunk), weights_only=True), expand_vector_stacks(record))
