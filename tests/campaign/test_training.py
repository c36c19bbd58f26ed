"""A short run of the training campaign. `python -m benchmarks.training` runs a long one."""

import itertools

import pytest
import torch

import glinsat
from benchmarks.training.loop import PRECISIONS, REGULARIZERS, Run, list_failures, train
from benchmarks.training.models import MODELS

KINDS = list(itertools.product(REGULARIZERS, PRECISIONS))


@pytest.mark.parametrize("index, model", list(enumerate(MODELS)))
def test_training_has_no_failure(index, model):
    counts = train(Run(model, *KINDS[index % len(KINDS)], seed=index, step_count=4, batch_size=16))
    assert not list_failures(counts)
    assert counts["SOLVED"] == counts["values compared"] == 64 and counts["gradients compared"] >= 32


@pytest.mark.parametrize("fault", ["wrong value", "wrong gradient"])
def test_the_reference_detects_a_fault(monkeypatch, fault):
    solve = glinsat.GLinSAT.solve

    def solve_with_fault(layer, scores, **keywords):
        if scores.dtype == torch.float32:
            scores = 1.01 * scores if fault == "wrong value" else scores + 0.2 * (scores - scores.detach())
        return solve(layer, scores, **keywords)

    monkeypatch.setattr(glinsat.GLinSAT, "solve", solve_with_fault)
    assert train(Run("assignment", "binary", "float32", seed=0, step_count=2, batch_size=16))[fault] >= 8


def test_linear_convergence_in_float64_leaves_iterations_for_extended_precision():
    """Some holdings fall to 1e-10, where the pivots' regularisation slows the float64 stage."""
    assert not list_failures(train(Run("turnover", "binary", "float32", 1683747741, step_count=42, batch_size=64)))


@pytest.mark.parametrize(
    "model, precision, seed",
    [
        ("tracking_error", "float32", 125260197),
        ("long_short", "float32", 1092495811),
        ("markowitz_with_costs", "float64", 1939568539),
    ],
)
def test_the_crossover_releases_no_slack_that_holds_a_variable(model, precision, seed):
    assert not list_failures(train(Run(model, "euclidean", precision, seed, step_count=42, batch_size=64)))


def test_dependent_angles_do_not_drift_without_limit():
    assert not list_failures(train(Run("power_flow", "binary", "float64", 2000466117, step_count=37, batch_size=64)))
