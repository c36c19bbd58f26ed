"""The disk cache of compiled code, the notice of a compile, and kernels built for another processor."""

import os
import platform
import shutil

import pytest

import glinsat
from tests.scripts import run_script

NOTICE = "glinsat: compiling "
SOLVE = "print(round(glinsat.project(torch.randn(3, 4), glinsat.sets.top_k(4, 2), method='apdagd').sum().item(), 1))"
# Tests may run as root, which can write anywhere.
READ_ONLY = """
import os, sys
def refuse_writes(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write and str(arguments[0]).startswith(os.environ["NUMBA_CACHE_DIR"]):
        raise PermissionError(arguments[0])
sys.addaudithook(refuse_writes)
"""


def run(script, before="", **environment):
    """The output, and the lines on standard error."""
    return run_script(f"{before}\nimport glinsat, logging, torch\n{script}", **environment)


def truncate(directory):
    for file in filter(os.path.isfile, directory.rglob("*")):
        file.write_bytes(file.read_bytes()[:100])


def test_a_cache_that_is_empty_then_damaged_then_read_only(tmp_path):
    output, notices = run(SOLVE, NUMBA_CACHE_DIR=tmp_path / "cache")
    assert output == "6.0" and all(line.startswith(NOTICE) for line in notices)
    assert any("routine on constraints" in line for line in notices) and any("CPU kernel" in line for line in notices)

    truncate(tmp_path)
    shutil.copytree(tmp_path / "cache", tmp_path / "damaged")
    configured = "logging.basicConfig(format='%(name)s|%(message)s')\n"
    repeated = [f"glinsat.compile|{line}" for line in notices]
    assert run(configured + SOLVE, NUMBA_CACHE_DIR=tmp_path / "cache") == ("6.0", repeated)
    assert run(SOLVE, READ_ONLY, NUMBA_CACHE_DIR=tmp_path / "cache") == ("6.0", [])

    silenced = "logging.getLogger('glinsat.compile').setLevel(logging.ERROR)\n"
    assert run(silenced + SOLVE, READ_ONLY, NUMBA_CACHE_DIR=tmp_path / "damaged") == ("6.0", [])


def test_it_runs_where_no_directory_can_be_written():
    # Numba then finds no place for a cache, as in a read-only install with a read-only home.
    output, notices = run(SOLVE, NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator")
    assert output == "6.0" and notices and all("set NUMBA_CACHE_DIR" in line for line in notices)


@pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="only there is a fused multiply-add optional"
)
def test_kernels_for_a_generic_processor():
    """Extended precision needs exact products, which such a processor must get from the C library."""
    script = """
scores = torch.randn(3, 5)
x = glinsat.project(scores, glinsat.sets.simplex(5), regularizer="shannon")
torch.testing.assert_close(x, scores.softmax(1))
t = torch.linspace(-1, 1, 150, dtype=torch.float64)
rows = glinsat.Constraints(A_eq=torch.eye(150).diff(n=5, dim=0), b_eq=0, lower=-torch.inf, upper=torch.inf)
basis, curve = torch.linalg.qr(t[:, None] ** torch.arange(5))[0], (3 * t + 1).sin()
x = glinsat.nearest(curve, rows, method="interior-point")
torch.testing.assert_close(x, basis @ (basis.T @ curve), rtol=0, atol=1e-8)
"""
    run(script, NUMBA_CPU_NAME="generic")


def test_an_edit_to_an_inlined_helper_invalidates_the_cache(tmp_path):
    package = shutil.copytree(glinsat.__path__[0], tmp_path / "glinsat", ignore=shutil.ignore_patterns("__pycache__"))
    imports = "from glinsat._symbolic.compiled import compiled, inlined\n"
    caller = "from glinsat._sampling.helper import get_value\n@compiled\ndef call_helper(): return get_value()"
    (package / "_sampling/caller.py").write_text(imports + caller)
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
    script += "from glinsat._sampling.caller import call_helper; print(call_helper())"
    for value in (1, 20):
        (package / "_sampling/helper.py").write_text(f"{imports}@inlined\ndef get_value(): return {value}")
        assert run_script(script, NUMBA_CACHE_DIR=tmp_path / "cache")[0] == str(value)
