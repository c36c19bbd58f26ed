"""NVIDIA's assembler accepts each kind of kernel, which needs no card, and one kernel serves every set and batch."""

import importlib.metadata
import shutil
import subprocess

import pytest
import torch

import glinsat
from benchmarks import families
from glinsat._codegen.gpu.engine import Variant
from glinsat._codegen.gpu.single_thread import Pattern
from glinsat._codegen.gpu.target import PtxCode
from glinsat._runtime.gpu.emulator import EMULATOR
from glinsat._runtime.gpu.kernels import emit_ptx, trace_kernel
from glinsat._solver.constants import DOUBLE, SINGLE
from glinsat._solver.floor import FLOOR_ARRAYS, floor
from glinsat._solver.inactive_rows import resolve_inactive_rows
from glinsat._solver.interior_point import interior_point
from glinsat._solver.newton import newton
from glinsat._solver.protocol import Traits
from glinsat._solver.refinement import refinement
from glinsat._solver.regularizers import BINARY, EUCLIDEAN, SHANNON
from glinsat._solver.tasks import NormalProblem, NormalResult, Problem, Result
from tests.gpu.parity import analyse_case

FORWARD, BACKWARD = Problem._fields + Result._fields, NormalProblem._fields + NormalResult._fields
TINY = Pattern.from_block_group(analyse_case(families.assignment(2))[0], 4)
VARIANTS = {
    "newton": Variant(newton, FORWARD, Traits(BINARY, SINGLE), 1),
    "one thread": Variant(newton, FORWARD, Traits(SHANNON, SINGLE), 0, TINY),
    "interior point": Variant(interior_point, FORWARD, Traits(EUCLIDEAN, DOUBLE, True, True, True), 3),
    "refinement": Variant(refinement, BACKWARD, Traits(BINARY, SINGLE), 5),
    "floor": Variant(floor, FLOOR_ARRAYS, Traits(EUCLIDEAN, DOUBLE, True, has_metric=True), 1),
}


@pytest.fixture(scope="module")
def ptxas():
    wheels = importlib.metadata.distributions(name="nvidia-cuda-nvcc")
    paths = [file.locate() for wheel in wheels for file in wheel.files if file.stem == "ptxas"]
    return next(iter(paths), None) or shutil.which("ptxas") or pytest.skip("needs ptxas")


@pytest.mark.parametrize("name", VARIANTS)
def test_ptxas_accepts_the_kernel(name, ptxas, tmp_path):
    ptx = emit_ptx(trace_kernel(VARIANTS[name], PtxCode)[0], VARIANTS[name])
    (tmp_path / "kernel.ptx").write_text(ptx)
    subprocess.run([ptxas, "-arch=sm_90", "-O1", "kernel.ptx"], cwd=tmp_path, check=True)
    assert ".maxnreg" in ptx and (tmp_path / "elf.o").stat().st_size


def test_every_set_and_batch_uses_the_same_kernels(emulator, monkeypatch):
    def list_kernels(case, batch, **keywords):
        variants, scores = set(), torch.randn(batch, families.size(case), requires_grad=True)
        monkeypatch.setattr(EMULATOR, "load_kernel", lambda variant: variants.add(variant) or load(variant))
        glinsat.project(scores, glinsat.Constraints(**case), engine="cuda", **keywords).square().sum().backward()
        return {variant for variant in variants if variant.method is not resolve_inactive_rows}  # for per-call data

    load = EMULATOR.load_kernel
    first = list_kernels(families.tour(4), 1, b_eq=1.0)  # the smallest tour that is more than one point
    assert {variant.method for variant in first} == {newton, refinement}
    assert list_kernels(families.tour(9), 16, b_eq=1.0) == first
    assert list_kernels(families.portfolio(), 3, b_eq=torch.ones(3, 1), theta=1) == first
