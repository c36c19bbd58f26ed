"""An MPS file gives its own set, or an error with the cause."""

import gzip
import math

import pytest

from glinsat import Constraints

MODEL = """NAME          SMALL
ROWS
 N  COST
 L  TOP
 G  FLOOR
 E  SUM
COLUMNS
    X         COST               1.0   TOP                2.0
    X         SUM                1.0
    Y         FLOOR              1.0   SUM                1.0
    Z         TOP                1.0   FLOOR             -1.5
RHS
    RHS       TOP                3.0   FLOOR             -1.0
    RHS       SUM                1.0
RANGES
    RNG       TOP                2.0
BOUNDS
 UP BND       X                  4.0
 LO BND       Y                 -1.0
ENDATA
"""
FIELDS = dict(A_le=[[2, 0, 1]], b_le=[3], A_ge=[[2, 0, 1], [0, 1, -1.5]], b_ge=[1, -1], A_eq=[[1, 1, 0]], b_eq=[1])
FIELDS |= dict(lower=[0, -1, 0], upper=[4, math.inf, math.inf])
SAME = {
    "windows": "\ufeff" + MODEL.replace("\n", "\r\n"),
    "old line ends": MODEL.replace("\n", "\r"),
    "comments and tabs": "* Caf\u00e9\n\n" + MODEL.replace(" TOP", "\tTOP"),
    "free format": MODEL.replace("   ", " ").replace("FLOOR", "a_long_name_for_a_row"),
    "names with spaces": MODEL.replace("FLOOR", "A ROW"),
    "quadratic objective": MODEL.replace("ENDATA", "QUADOBJ\n    X X 1e-15\nENDATA"),
    "unnamed vectors": MODEL.replace("RHS    ", "       ").replace("BND", "   "),
    "bounds before the right-hand side": MODEL.replace(" UP BND       X                  4.0\n", "").replace(
        "RHS\n", "BOUNDS\n UP BND X 4\nRHS\n"
    ),
    "an infinite bound": MODEL.replace("ENDATA", " UP BND Y 1e20\n UP BND Z 1e30\nENDATA"),
    "an infinite right-hand side": MODEL.replace(" E  SUM", " E  SUM\n L  FREE")
    .replace("X         SUM                1.0", "X SUM 1 FREE 5")
    .replace("RHS       SUM                1.0", "RHS SUM 1 FREE 1e20"),
    "a sense": MODEL.replace("ROWS", "OBJSENSE\n    MAX\nROWS"),
}
REFUSED = {
    "TPO": ("RHS       TOP", "RHS       TPO"),
    "SMU": ("X         SUM", "X         SMU"),
    "POT": ("RNG       TOP", "RNG       POT"),
    "'W' is not under COLUMNS": ("BND       Y", "BND       W"),
    "'name' for a section": (" Z   ", " name"),
    "no section 'LAZYCONS'": ("COLUMNS", "LAZYCONS\n L  LAZY\nCOLUMNS"),
    "'-1,5' needs a decimal point": ("-1.5", "-1,5"),
    "1e-14": ("-1.5", "1e-14"),
    "duplicate": ("RANGES", "    RHS       SUM                2.0\nRANGES"),
    "same name": (" E  SUM", " E  SUM\n L  TOP"),
    "semi-continuous": ("UP BND", "SC BND"),
    "ENDATA": ("ENDATA", ""),
    "RANGES comes before RHS": ("RHS\n", "RANGES\n    RNG FLOOR 1\nRHS\n"),
    "RHS has two vectors, 'RHS' and 'OTHER'": ("RHS       SUM", "OTHER     SUM"),
    "RANGES has two vectors": ("BOUNDS", "    OTHER FLOOR 1\nBOUNDS"),
    "BOUNDS has two vectors": ("LO BND", "LO OTHER"),
    "row type 'GE'": (" G  FLOOR", " GE FLOOR"),
    "'SUM' to reach infinity": ("RHS       SUM                1.0", "RHS SUM 1e30"),
    "1.5x": ("-1.5", "-1.5x"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="small.mps", **bounds):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        constraints = Constraints.from_mps(tmp_path / name, **bounds)
        return {field: getattr(constraints, field).to_dense().tolist() for field in FIELDS}

    return read


@pytest.mark.parametrize("form", SAME)
def test_same_set(read, form):
    assert read(SAME[form]) == FIELDS


def test_any_file_name(read):
    for name in ("SMALL.SIF", "small", "small.qps", "small.mps.txt", "small.lp", "caf\u00e9 1.MPS"):
        assert read(MODEL, name) == FIELDS
    assert read(gzip.compress(MODEL.encode()), "small.mps.gz") == FIELDS


def test_given_bounds_replace_only_infinite_ones(read):
    assert read(MODEL, lower=-7, upper=5) == FIELDS | dict(upper=[4, 5, 5])


@pytest.mark.parametrize("coefficient", [1e-10, 1e18])
def test_coefficients_of_any_size_are_kept(read, coefficient):
    assert read(MODEL.replace("-1.5", str(coefficient)))["A_ge"][1][2] == coefficient


@pytest.mark.parametrize("cause", REFUSED)
def test_the_cause_is_named(read, cause):
    with pytest.raises(ValueError, match=cause):
        read(MODEL.replace(*REFUSED[cause]))


def test_a_huge_right_hand_side_of_a_row_in_large_units_is_kept(read):
    fields = read(MODEL.replace("-1.5", "1e21").replace("-1.0\n    RHS", "2e21\n    RHS"))
    assert (fields["A_ge"][1], fields["b_ge"][1]) == ([0, 1, 1e21], 2e21)


@pytest.mark.parametrize("number", ["-1.50000000000", "       -15D-01"], ids=["too long", "Fortran's exponent"])
def test_a_number_that_the_fixed_format_would_truncate_is_refused(read, number):
    with pytest.raises(ValueError, match="fixed format, which line 11"):
        read(SAME["names with spaces"].replace("-1.5".rjust(len(number)), number))


def test_an_old_highspy_is_refused(read, monkeypatch):
    monkeypatch.setattr("highspy.Highs.versionMinor", lambda _: 15)
    with pytest.raises(ImportError, match=r"highspy 1\.16\.1 or later"):
        read(MODEL)


def test_other_files_are_refused(read, tmp_path):
    with pytest.raises(ValueError, match=r"notes\.mps"):
        read("not a model", "notes.mps")
    with pytest.raises(FileNotFoundError):
        Constraints.from_mps(tmp_path / "absent.mps")
