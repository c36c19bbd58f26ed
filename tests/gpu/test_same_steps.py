"""Each method is written once, so all three engines take the same steps on the same input, up to rounding."""

import pytest
import torch
from torch.testing import assert_close

import glinsat
from tests.gpu.parity import BOTH_THREAD_GROUPS

CASE = dict(A_le=[[1.0, -2.0, 0.5]], b_le=0.4, A_eq=[[1.0, 1.0, 1.0]], b_eq=1.0, lower=-0.5, upper=[1.0, 2.0, 0.7])


@BOTH_THREAD_GROUPS
@pytest.mark.parametrize("method", ["auto", "interior-point"], ids=["newton", "interior point"])
def test_the_engines_take_the_same_steps(device, method):
    scores = torch.tensor([0.9, -0.4, 0.3], dtype=torch.float64)

    def solved_by_each(**options):
        """Data that comes with the call has no centre, so the start is cold."""
        places = dict(numba="cpu", torch=device, cuda=device)
        first, *others = found = [
            glinsat.solve(scores.to(place), glinsat.Constraints(**CASE), 3.0, engine=name, b_eq=1.0, **options)
            for name, place in places.items()
        ]
        assert [solution.engine for solution in found] == [f"{name}-cholesky" for name in places]
        for other in others:
            assert (other.status.item(), other.iterations.item()) == (first.status.item(), first.iterations.item())
            assert_close(other.x.cpu(), first.x, atol=1e-12, rtol=0)
        return first

    whole, early = solved_by_each(method=method), solved_by_each(method=method, max_iter=2)
    assert whole.ok and whole.iterations > 3 and early.status == glinsat.Status.MAX_ITER
    assert (early.x - whole.x).abs().max() > 1e-6
