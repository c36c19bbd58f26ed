"""DC3's problems are the paper's, their optima are right, and a user's file is checked."""

import cvxpy
import numpy as np
import pytest

from examples.common import InputError
from examples.dc3.data import generate, read, split
from examples.dc3.optimum import optimal_values


def test_the_optima_agree_with_clarabel():
    data, y = generate(), cvxpy.Variable(100)
    test = split(data.inputs)["test"]
    assert np.array_equal(test, data.inputs[9167:])
    cost = cvxpy.Minimize(data.q @ y**2 / 2 + data.p @ y)
    expected = [cvxpy.Problem(cost, [data.A @ y == b, data.G @ y <= data.h]).solve("CLARABEL") for b in test[:3]]
    np.testing.assert_allclose(optimal_values(data, test[:3], convex=True), expected, rtol=1e-6)


def test_a_saved_problem_is_read_back(tmp_path):
    np.savez(tmp_path / "own.npz", **generate(6)._asdict())
    assert all(map(np.array_equal, read(tmp_path / "own.npz"), generate(6)))


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(h=np.ones(4)), r"h in .* shaped \(3\)"),
        (dict(q=np.full(6, np.nan)), "q in .* finite"),
        (dict(inputs=np.ones((5, 3))), "at least 12 rows"),
        (dict(G="text"), "numeric arrays"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, message):
    np.savez(tmp_path / "own.npz", **generate(6)._asdict() | change)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "own.npz")
