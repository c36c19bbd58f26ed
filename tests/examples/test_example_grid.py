"""The grid's DC model, against a triangle solved by hand and against PGLib's published costs."""

import numpy as np
import pytest
import torch

import glinsat
from examples.common import InputError
from examples.power_flow.grid import find_case, read_grid
from examples.power_flow.model import grid_constraints
from examples.power_flow.optimum import optimal_dispatch

TRIANGLE = """function mpc = triangle  % three equal lines; the one from the cheap generator to the load is rated 50 MW
mpc.baseMVA = 100;
mpc.bus = [
    30 1 90 0 0;
    10 3 0 0 0;  % the cheap generator's
    20 2 0 0 0;
];
mpc.gen = [10 0 0 0 0 1 100 1 200 0; 20 0 0 0 0 1 100 1 200 0; 30 0 0 0 0 1 100 0 200 0];
mpc.gencost = [2 0 0 2 10 0; 2 0 0 2 20 5; 2 0 0 2 1 0];
mpc.branch = [
    10, 30, 0, 0.1, 0, 50, 0, 0, 0, 0, 1
    10, 20, 0, 0.1, 0, 0, 0, 0, 0, 0, 1
    20, 30, 0, 0.05, 0, 0, 0, 0, 2, 0, 1
];
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "case.m").write_text(text, newline="")
        return read_grid(tmp_path)

    return read


@pytest.mark.parametrize("text", [TRIANGLE, "\ufeff" + TRIANGLE.upper().replace("\n", "\r\n")])
def test_a_congested_triangle(read, text):
    # The rated line carries 2/3 of the cheap generator's output, and 1/3 of the other's.
    grid, loads = read(text), np.array([[0.9, 0, 0], [1.8, 0, 0]])
    dispatch, flows, costs = optimal_dispatch(grid, loads)
    np.testing.assert_allclose(dispatch, [[0.6, 0.3], [0, 1.8]], atol=1e-9)
    np.testing.assert_allclose(flows, [[0.5], [0.6]])
    np.testing.assert_allclose(costs, [600 + 605, 3605 + 10 * 1000])
    scores = -torch.tensor(grid.costs[:, 1]).expand(2, -1)
    decoded = glinsat.decode(scores, grid_constraints(grid), False, b_eq=loads, soft_le=grid.overload_price)
    np.testing.assert_allclose(decoded, dispatch, atol=1e-9)


@pytest.mark.parametrize("case, published", [("5", 1.7480e4), ("case24_ieee_rts", 6.1001e4)])
def test_the_costs_that_pglib_lists(case, published):
    grid = read_grid(find_case(case))
    assert optimal_dispatch(grid, (grid.load + grid.fixed_load)[None])[2] == pytest.approx([published], rel=5e-5)


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("mpc.gencost", "mpc.cost", "no table mpc.gencost"),
        ("10, 20,", "10, 40,", "bus 40 is used"),
        ("2 0 0 2 10 0", "1 0 0 2 10 0", "polynomial"),
        ("0, 0.05,", "0, 0,", "reactance"),
        ("mpc.gen =", "mpc.bus(:, 3) = mpc.bus(:, 3) / 1e3;\nmpc.gen =", "changes its tables"),
    ],
)
def test_the_cause_is_named(read, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read(TRIANGLE.replace(old, new))


def test_a_large_grid_takes_few_iterations():
    """Its angles are free auxiliary variables. With one cap on all their weights, it takes over 70."""
    grid = read_grid(find_case("500"))
    constraints, loads = grid_constraints(grid), torch.tensor(grid.draw_loads(2, 0))
    solution = glinsat.solve(torch.zeros(2, constraints.n).double(), constraints, 1.0, b_eq=loads)
    assert solution.ok.all() and solution.iterations.max() <= 20
