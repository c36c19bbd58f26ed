"""The start of a new process, with Numba's cache filled and empty."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.cells import BASELINE, Row

EMPTY_CACHE_CELLS = {"empty cache, first call": ["first call"], "empty cache, whole tour": ["first call", "tour"]}


def startup_rows(quick, baseline):
    _new_process()  # fills the cache
    steps = _new_process()
    yield from (
        Row("startup", "new process", step, steps[step][0], peak_bytes=steps[step][1])
        for step in steps
        if step != "tour"
    )
    if quick:
        return
    with ThreadPoolExecutor() as pool:  # compiling takes one core, so both sources do it at once
        runs = list(pool.map(_with_empty_cache, [None, baseline] if baseline else [None]))
    for cell, counted in EMPTY_CACHE_CELLS.items():
        ours, *older = (sum(steps[step][0] for step in counted) for steps in runs)
        yield Row("startup", cell, "glinsat", ours)
        yield from (Row("startup", cell, BASELINE, seconds, seconds / ours) for seconds in older)


def _with_empty_cache(checkout):
    source = dict(PYTHONPATH=str(checkout / "src")) if checkout else {}
    with tempfile.TemporaryDirectory() as empty:
        return _new_process("--tour", NUMBA_CACHE_DIR=empty, **source)


def _new_process(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.wide.first_call", *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))
