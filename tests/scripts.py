"""Runs a script in a new process that has imported torch, which is slow, and neither glinsat nor Numba."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path


def get_context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])
    return multiprocessing.get_context("forkserver")


def run_script(source, *arguments, **environment):
    """The script's output, and the lines on its standard error."""
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "output"), Path(directory, "errors")
        process = get_context().Process(
            target=_execute_script, args=(source, arguments, environment, paths), daemon=True
        )
        process.start()
        process.join(200)
        process.kill()
        output, errors = (path.read_text() for path in paths)
    assert process.exitcode == 0, errors
    return output.strip(), errors.splitlines()


def _execute_script(source, arguments, environment, paths):
    assert "glinsat" not in sys.modules and "numba" not in sys.modules
    os.environ.update({name: str(value) for name, value in environment.items()})
    sys.argv[1:] = map(str, arguments)
    sys.stdout, sys.stderr = (path.open("w") for path in paths)
    exec(source, {"__name__": "__main__"})
