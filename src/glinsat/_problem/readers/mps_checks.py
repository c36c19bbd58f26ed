"""Finds where HiGHS reads another set than an MPS file states, with no warning. Each check returns the causes."""

import re
from collections.abc import Iterator
from typing import Any

_SECTIONS = "COLUMNS|RHS|RANGES|BOUNDS|SOS|SETS|INDICATORS|QUADOBJ|QMATRIX|OBJSENSE|OBJNAME"
_MISREAD_LINES = {  # between ROWS and ENDATA
    r"^[ \t]+(NAME|OBJSENSE|[QC]SECTION|QCMATRIX)[ \t]+\S+[ \t]+[-+.\d]": "HiGHS takes {!r} for a section; rename it.",
    rf"^(?!(?:{_SECTIONS}|MIN.*|MAX.*)\b)([A-Z]+)[ \t]*$": "HiGHS knows no section {!r}; correct or remove it.",
    r"^[ \t]+\S+[ \t].*\S[ \t]+([-+]?[\d.]+,\d+)[ \t]*$": "The number {!r} needs a decimal point.",
}
_SECTION_ORDER = ("ROWS", "COLUMNS"), ("COLUMNS", "BOUNDS"), ("ROWS", "RHS"), ("ROWS", "RANGES"), ("RHS", "RANGES")
_SECTION_HEADING = re.compile(rf"(?i)\s*(ROWS|ENDATA|{_SECTIONS})\s*|(RHS|RANGES|BOUNDS|[QC]SECTION)\s+\S+\s*")
# In the fixed format, HiGHS reads whatever starts in a field's first column, and no exponent written with D.
_NUMBER = r" *(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)? *"
_FIXED_FIELDS = {r" *": (slice(12, 14), slice(22, 24), slice(47, 49)), _NUMBER: (slice(24, 39), slice(49, None))}
_FIXED_VECTOR_NAME = slice(4, 12)


def check_lines(text: str) -> list[str]:
    """The causes that the text alone shows."""
    body = re.split(r"(?im)^[ \t]*(?:ROWS|ENDATA)[ \t]*$", text)[1:2]
    found = ((re.search(line, "".join(body), re.I | re.M), cause) for line, cause in _MISREAD_LINES.items())
    causes = [cause.format(match[1]) for match, cause in found if match]
    lines = list(_list_data_lines(text))
    for section, line_number, line in lines:
        if section == "ROWS" and len(row_type := line.split()[0]) > 1:
            causes.append(f"Line {line_number} has the row type {row_type!r}; write N, L, G or E.")
    sections = [section for section, _, _ in lines]
    for first, second in _SECTION_ORDER:
        if second in sections and first in sections[sections.index(second) :]:
            causes.append(f"Its section {second} comes before {first}; put {first} first.")
    return causes


def check_model(model: Any, text: str, is_fixed_format: bool) -> list[str]:
    """The causes that need the names and the types that HiGHS has read."""
    if any(kind.name in ("kSemiContinuous", "kSemiInteger") for kind in model.integrality_):
        return ["It has semi-continuous variables, which are not linear; remove those bounds."]
    column_names, first_words = set(model.col_names_), set(re.findall(r"^[ \t]*(\S+)", text, re.MULTILINE))
    if unlisted := [name for name in model.col_names_ if name.split()[0] not in first_words]:
        return [f"The column {name!r} is not under COLUMNS; correct its name, or list it there." for name in unlisted]
    vector_names: dict[str, str] = {}
    for section, line_number, line in _list_data_lines(text):
        if section not in ("COLUMNS", "RHS", "RANGES", "BOUNDS") or "'MARKER'" in line:
            continue
        if is_fixed_format and not _is_aligned(line):
            return [
                f"Names with spaces need the fixed format, which line {line_number}, {line.strip()!r}, does not have; "
                "align its fields and write exponents with E, or remove the spaces."
            ]
        name = line[_FIXED_VECTOR_NAME].strip() if is_fixed_format else _get_vector_name(section, line, column_names)
        if name and section != "COLUMNS" and name != (first := vector_names.setdefault(section, name)):
            return [f"Its section {section} has two vectors, {first!r} and {name!r} (line {line_number}); keep one."]
    return []


def _list_data_lines(text: str) -> Iterator[tuple[str, int, str]]:
    """Each line that is no heading and no comment, with its section and its line number."""
    section = ""
    for line_number, line in enumerate(text.split("\n"), 1):
        if heading := _SECTION_HEADING.fullmatch(line):
            if (section := (heading[1] or heading[2]).upper()) == "ENDATA":
                return
        elif line.strip() and not line.startswith("*"):
            yield section, line_number, line


def _is_aligned(line: str) -> bool:
    return all(re.fullmatch(pattern, line[field]) for pattern, fields in _FIXED_FIELDS.items() for field in fields)


def _get_vector_name(section: str, line: str, column_names: set[str]) -> str:
    """In the free format. It is empty where the line omits it."""
    words = line.split()
    if section == "BOUNDS":
        return words[1] if len(words) > 2 and words[1] not in column_names else ""
    return words[0] if len(words) % 2 else ""
