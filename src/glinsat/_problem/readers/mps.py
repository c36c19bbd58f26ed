"""Reads an MPS file through HiGHS."""

import fileinput
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from glinsat._extras import import_extra
from glinsat._problem.readers.mps_checks import check_lines, check_model
from glinsat._solver.primitives import CONVENTIONAL_INFINITY

# The widest ranges that HiGHS takes.
_OPTIONS = dict(log_to_console=False, small_matrix_value=1e-12, large_matrix_value=np.inf, infinite_bound=np.inf)
_HARMLESS = re.compile("with spaces|Hessian")  # names in a fixed-format file, and the objective
_MIN_HIGHS_VERSION = 1, 16, 1  # earlier ones misread malformed numbers with no warning
_MAX_RELATIVE_RHS = 1e15  # of a row's largest coefficient: below it, a huge right-hand side is a matter of units


def read_mps_fields(path: str | os.PathLike[str], lower: Any, upper: Any) -> dict[str, Any]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"path {str(path)!r} is not a file")
    with fileinput.hook_compressed(path, "r", encoding="utf-8-sig", errors="backslashreplace") as file:
        text = file.read()
    model, complaints, is_fixed_format = _read(text)
    if complaints := check_lines(text) or complaints or check_model(model, text, is_fixed_format):
        raise ValueError(f"path {str(path)!r} cannot be read as MPS. {' '.join(complaints[:3])}")
    entries = model.a_matrix_
    matrix = sp.csc_array((entries.value_, entries.index_, entries.start_), (model.num_row_, model.num_col_)).tocsr()
    fields: dict[str, Any] = {}
    for name, own, fallback in (("lower", model.col_lower_, lower), ("upper", model.col_upper_, upper)):
        own = np.where(np.abs(own) < CONVENTIONAL_INFINITY, own, np.copysign(np.inf, own))
        fields[name] = own if fallback is None else np.where(np.isinf(own), fallback, own)
    bottom, top = np.array(model.row_lower_), np.array(model.row_upper_)
    limit = np.maximum(CONVENTIONAL_INFINITY, _MAX_RELATIVE_RHS * abs(matrix).max(axis=1).toarray())
    equal = bottom == top
    if len(infinite_rows := np.flatnonzero((bottom >= limit) | (top <= -limit))):
        name = model.row_names_[infinite_rows[0]]
        raise ValueError(f"path {str(path)!r} requires the row {name!r} to reach infinity; correct its RHS")
    is_le, is_ge = ~equal & (top < limit), ~equal & (bottom > -limit)
    for kind, rows, rhs in (("le", is_le, top), ("ge", is_ge, bottom), ("eq", equal, top)):
        if rows.any():
            fields[f"A_{kind}"], fields[f"b_{kind}"] = matrix[rows], rhs[rows]
    return fields


def _read(text: str) -> tuple[Any, list[str], bool]:
    """HiGHS's model, what it says that it ignored or could not read, and whether it used its fixed-format reader."""
    highspy = import_extra("highspy", "Constraints.from_mps", "mps")
    reader = highspy.Highs()
    if (reader.versionMajor(), reader.versionMinor(), reader.versionPatch()) < _MIN_HIGHS_VERSION:
        raise ImportError(
            f"Constraints.from_mps needs highspy {'.'.join(map(str, _MIN_HIGHS_VERSION))} or later, and found "
            f"{reader.version()}: run `pip install --upgrade highspy`"
        )
    with tempfile.TemporaryDirectory() as directory:
        copy, log = Path(directory, "model.mps"), Path(directory, "log")  # HiGHS tells the format from the name
        copy.write_text(text, encoding="utf-8")
        for option, value in (_OPTIONS | dict(log_file=str(log))).items():
            reader.setOptionValue(option, value)
        failed = reader.readModel(str(copy)) == highspy.HighsStatus.kError or not reader.getNumCol()
        reader.setOptionValue("log_file", "")  # closes it
        messages = re.findall(r"^(?:WARNING|ERROR): *(.*)", log.read_text("utf-8", "replace"), re.MULTILINE)
    complaints = [f"HiGHS says: {line}." for line in messages if not _HARMLESS.search(line) and directory not in line][
        :2
    ]
    if failed:
        complaints.append("It must be UTF-8 text, complete up to ENDATA, with upper-case keywords and decimal points.")
    return reader.getLp(), complaints, any("with spaces" in line for line in messages)
