"""The benchmarks' sets at full size, and generated hard sets."""

import hypothesis
import pytest
import torch
from torch.utils._pytree import tree_map

import glinsat
from benchmarks import families
from tests import hard_cases, references
from tests.gpu.parity import ENGINE, assert_matches_reference, create_cotangent, solve_and_compare

FAMILIES = "tour", "matching", "portfolio", "commitment", "dense", "flow", "storage", "ranking", "routing"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64][: 1 + torch.cuda.is_available()])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(device, family, dtype):
    case = getattr(families, family)()
    scores = torch.randn(8 if device.type == "cuda" else 1, families.size(case), dtype=dtype).to(device)
    solution, gradient = solve_and_compare(case, scores)
    assert solution.ok.all()
    reference = references.by_continuation(
        case, scores[0].cpu().numpy(), 3.0, create_cotangent(scores)[0].cpu().numpy()
    )
    assert_matches_reference(solution.x[0], gradient[0], reference)


@pytest.mark.parametrize("family", ["tour", "commitment"])
def test_copies_of_a_sample_agree_to_the_bit(gpu, family):
    """A race would make them differ."""
    constraints = glinsat.Constraints(**getattr(families, family)())
    scores = torch.randn(constraints.n, device=gpu).repeat(4096, 1).requires_grad_()
    solution = glinsat.solve(scores, constraints, engine="cuda")
    (gradient,) = torch.autograd.grad(solution.x.square().sum(), scores)
    assert solution.engine == ENGINE and solution.ok.all()
    assert (solution.x == solution.x[0]).all() and (gradient == gradient[0]).all()


def test_hard_cases(device, monkeypatch):
    solve = glinsat.solve

    def solve_on_device(scores, *arguments, **options):
        solution = solve(scores.to(device), *arguments, **options | dict(engine="cuda"))
        assert solution.engine == ENGINE
        return tree_map(torch.Tensor.cpu, solution)

    @hypothesis.settings(
        max_examples=100 if device.type == "cuda" else 8, deadline=None, derandomize=True, database=None
    )
    @hypothesis.given(hard_cases.recipes)
    def run(recipe):
        assert not hard_cases.judge(recipe).keys() & set(hard_cases.FAULTS)

    monkeypatch.setattr(glinsat, "solve", solve_on_device)
    run()
