import numpy as np
import pytest

from adaptnet.data.readers import npz
from adaptnet.data.readers.arrays import read_array_file
from adaptnet.errors import UserError

X = np.random.default_rng(0).normal(size=(50, 7, 9))


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(npz, "_BLOCK_BYTES", 100)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4"), X > 0, X.astype(str)])
def test_blocks_give_the_saved_array(tmp_path, save, x):
    save(tmp_path / "data.npz", y=X[:, 0, 0], x=x)
    np.testing.assert_array_equal(read_array_file(tmp_path / "data.npz")["x"], x, strict=True)


def test_corrupt_array_is_refused(tmp_path):
    np.savez(path := tmp_path / "data.npz", x=X)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="array x has a wrong checksum"):
        read_array_file(path)
