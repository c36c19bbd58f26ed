"""The matrix products of `Entries` in each array namespace, against NumPy's dense ones."""

import importlib

import numpy as np
import pytest
import torch

from glinsat._arrays import get_namespace, to_numpy
from glinsat._entries import Entries, join


@pytest.fixture(params=["numpy", "torch", "jax"])
def converters(request):
    """One for values and one for indices."""
    if request.param == "jax":
        jnp = pytest.importorskip("jax.numpy")
        importlib.import_module("glinsat._jax.arrays")
        return jnp.asarray, np.asarray
    return (torch.from_numpy if request.param == "torch" else np.asarray,) * 2


@pytest.mark.parametrize("batch", [(), (3,)], ids=["shared", "per sample"])
@pytest.mark.parametrize("size, density", [(5, 1.0), (5, 0.5), (300, 0.01)])
def test_products_match_dense_ones(converters, batch, size, density):
    convert, convert_index = converters
    random = np.random.default_rng(0)
    mask = random.random((size, size + 1)) < density
    dense = (random.normal(size=(*batch, *mask.shape)) * mask).astype(np.float32)
    x, y = (random.normal(size=(3, length)).astype(np.float32) for length in mask.shape[::-1])
    index = None if mask.all() else convert_index(np.stack(mask.nonzero()))
    matrix = Entries(convert(dense[..., mask]), index, *mask.shape)
    outer = (y[:, :, None] * x[:, None, :])[:, mask]
    for actual, expected in [
        (matrix.to_dense(), dense),
        (matrix.matvec(convert(x)), (dense @ x[..., None])[..., 0]),
        (matrix.rmatvec(convert(y)), (y[:, None] @ dense)[:, 0]),
        (matrix.outer(convert(y), convert(x)), outer if batch else outer.sum(0)),
        (matrix.compute_row_max_norms(), abs(dense).max(-1)),
        (join([convert(x[0]), convert(y)]), np.hstack([x[[0, 0, 0]], y])),
    ]:
        assert get_namespace(actual) is get_namespace(matrix.values)
        np.testing.assert_allclose(to_numpy(actual), expected, atol=1e-5)
