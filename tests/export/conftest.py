import subprocess

import numpy as np
import pytest

import glinsat

# It reads samples from its input, and writes each one's status and point. The workspace starts full of NaN.
MAIN = """
#include <stdio.h>
#include <string.h>
#include "layer.h"

static _Alignas(LAYER_WORKSPACE_ALIGNMENT) unsigned char workspace[LAYER_WORKSPACE_BYTES + 64];

int main(void) {{
    static float scores[LAYER_VARIABLE_COUNT], x[LAYER_VARIABLE_COUNT];
    {declarations}
    memset(workspace, 255, sizeof workspace);
    while (fread(scores, sizeof scores, 1, stdin) {reads}) {{
        float status = layer_solve(scores, {arguments} x, workspace);
        fwrite(&status, sizeof status, 1, stdout);
        fwrite(x, sizeof x, 1, stdout);
    }}
    for (int index = 0; index < 64; index++)
        if (workspace[LAYER_WORKSPACE_BYTES + index] != 255) return 1;
    return 0;
}}
"""


@pytest.fixture
def run_in_c(tmp_path):
    """Exports a layer, links it, and returns the statuses and points of a batch."""

    def run(layer, scores, inputs, compiler=("gcc",), emulator=(), **options):
        glinsat.export_library(layer, tmp_path / "new", "layer", list(inputs), **options)
        source = MAIN.format(
            declarations="".join(f"static double in_{name}[LAYER_LENGTH_{name}];" for name in inputs),
            reads="".join(f"&& fread(in_{name}, sizeof in_{name}, 1, stdin)" for name in inputs),
            arguments="".join(f"in_{name}, " for name in inputs),
        )
        (tmp_path / "new/main.c").write_text(source)
        command = [*compiler, "-Wall", "-Werror", "main.c", "layer.o", "-lm", "-o", "main"]
        subprocess.run(command, cwd=tmp_path / "new", check=True)
        arrays = [np.asarray(scores, np.float32), *(np.asarray(array, np.float64) for array in inputs.values())]
        samples = b"".join(part.tobytes() for sample in zip(*arrays) for part in sample)
        output = subprocess.run([*emulator, tmp_path / "new/main"], input=samples, capture_output=True, check=True)
        results = np.frombuffer(output.stdout, np.float32).reshape(len(scores), -1)
        return results[:, 0].astype(int).tolist(), results[:, 1:]

    return run
