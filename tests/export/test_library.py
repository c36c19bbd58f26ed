"""The exported function, linked into a C program and compared with the layer."""

import re
import shutil
import subprocess
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
import torch

import glinsat
from glinsat import Constraints, GLinSAT, Status, sets

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")


def assert_matches_layer(actual, expected, statuses):
    assert actual[0] == expected.status.tolist() == statuses
    is_compared = (expected.status != Status.INFEASIBLE).numpy()  # there, `x` is wherever the last stage stopped
    np.testing.assert_allclose(actual[1][is_compared], expected.x.flatten(1).detach()[is_compared], atol=2e-5)
    assert np.isfinite(actual[1]).all()


def test_every_stage_and_status(run_in_c, tmp_path):
    """Two blocks: an assignment with its own marginals, and a variable with an inequality."""
    rows = np.c_[np.r_[np.kron(np.eye(3), np.ones(3)), np.tile(np.eye(3), 3)], np.zeros(6)]
    layer = GLinSAT(Constraints(A_eq=rows, b_eq=1.0, A_le=np.eye(10)[9], b_le=0.5, lower=0, upper=1), 3.0)
    scores, b_eq, b_le = torch.randn(8, 10), torch.ones(8, 6).double(), torch.full((8, 1), 0.5).double()
    scores[1, :3], scores[2, :3], scores[3, 0], scores[4, 0] = -1e9, -1e35 * torch.arange(1, 4), -torch.inf, torch.nan
    b_eq[5, 0], b_le[6], b_le[7] = 2.0, 1e20, -1e-17
    actual = run_in_c(layer, scores, dict(b_le=b_le, b_eq=b_eq))
    statuses = [*[Status.SOLVED] * 4, Status.INVALID_INPUT, Status.INFEASIBLE, Status.SOLVED, Status.SOLVED]
    assert_matches_layer(actual, layer.solve(scores, b_le=b_le, b_eq=b_eq), statuses)

    symbols = subprocess.run(["nm", "--extern-only", tmp_path / "new/layer.o"], capture_output=True, text=True).stdout
    names = {line.split()[-1] for line in symbols.splitlines()}
    assert names <= {"layer_solve", "memcpy", "memset", "fma", "floor", "_GLOBAL_OFFSET_TABLE_"}
    sections = subprocess.run(["size", "-A", tmp_path / "new/layer.o"], capture_output=True, text=True).stdout.split()
    assert ".bss" not in sections and ".data" not in sections


def test_a_safety_layer_from_cvxpy(run_in_c):
    u, A, b = cp.Variable(4), cp.Parameter((12, 4), name="A"), cp.Parameter(12, name="b")
    layer = GLinSAT(Constraints.from_cvxpy(u, [A @ u <= b, u >= -2, u <= 2]), regularizer="euclidean")
    scores, inputs = 3 * torch.randn(20, 4), dict(b=torch.rand(20, 12).double(), A=torch.randn(20, 12, 4).double())
    inputs["b"][0], inputs["A"][1, 0, 0] = -100.0, torch.nan
    statuses = [Status.INFEASIBLE, Status.INVALID_INPUT, *[Status.SOLVED] * 18]
    assert_matches_layer(run_in_c(layer, scores, inputs), layer.solve(scores, parameters=inputs), statuses)


def test_a_singular_metric(run_in_c):
    factor = np.array([[1.0, -1, 0], [0, 1, -1]])
    layer = GLinSAT(Constraints(lower=np.zeros(3), upper=np.inf), regularizer="euclidean", metric=factor.T @ factor)
    statuses, x = run_in_c(layer, torch.tensor([[-2.0, 0, 1], [1, 0, 1]]), {})
    assert statuses == [Status.SOLVED, Status.UNBOUNDED]
    np.testing.assert_allclose(x[0], [0, 1, 2], atol=1e-6)


def test_the_program_in_the_manual(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    python, c, command = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("py", "c", "sh"))
    monkeypatch.chdir(tmp_path)
    exec(python, names := dict(torch=torch, glinsat=glinsat))
    Path("main.c").write_text(c)
    subprocess.run(command.split(), check=True)
    action = subprocess.run(["./controller"], capture_output=True, check=True).stdout.split()
    expected = names["safety"](names["network"](torch.tensor([1.0, 0, -1, 2, 0, 1])), b_le=0.05)
    np.testing.assert_allclose([*map(float, action)], expected.detach(), atol=1e-5)


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")), reason="needs tools for 64-bit Arm"
)
def test_a_frozen_layer_on_arm(run_in_c):
    layer, scores = GLinSAT(sets.assignment(4), 2.0, regularizer="shannon"), torch.randn(4, 4, 4)
    scores[1, 0], scores[2, 0], scores[3, 0, 0] = -1e9, -torch.inf, torch.nan
    tools = ("aarch64-linux-gnu-gcc", "-static"), ["qemu-aarch64"]
    actual = run_in_c(layer, scores, {}, *tools, target="aarch64-linux-gnu")
    statuses = [Status.SOLVED, Status.SOLVED, Status.INFEASIBLE, Status.INVALID_INPUT]
    assert_matches_layer(actual, layer.solve(scores), statuses)


@pytest.mark.parametrize(
    "options, arguments, message",
    [
        (dict(method="apdagd"), {}, 'method="apdagd"'),
        (dict(linear_solver="cg"), {}, 'linear_solver="cg"'),
        ({}, dict(inputs=["b_le"]), "'b_le'.*can take lower, upper"),
        ({}, dict(inputs=["metric"]), "'metric'"),
        ({}, dict(inputs="b_eq"), "list of distinct names"),
        ({}, dict(inputs=["b_eq", "b_eq"]), "list of distinct names"),
        ({}, dict(name="2nd layer"), "name must be a C identifier"),
        ({}, dict(target="armv7-linux-gnueabihf"), "target must be"),
    ],
)
def test_what_cannot_be_served_names_itself(tmp_path, options, arguments, message):
    with pytest.raises(ValueError, match=message):
        glinsat.export_library(GLinSAT(sets.simplex(3), **options), tmp_path, **arguments)
    assert not list(tmp_path.iterdir())
