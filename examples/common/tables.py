"""Read a time series (prices, load) from a CSV file as spreadsheets and exports really save it."""

import csv
import re
import sys
import warnings
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from . import InputError

CALENDAR_COLUMNS = ["year", "month", "day"]
TIME_COLUMNS = ["date", "datetime", "timestamp", "time"]
MISSING = ["", "-", "na", "n/a", "#n/a", "nan", "null", "none"]
CALENDAR_PARTS = r"year|quarter|month|week|day|hour|minute|period|weekday|day.?of.?(week|year)"
UTC_OFFSET = r"(?<=:\d\d)(?:\.0+)? ?(?:Z|UTC|GMT|(?:UTC|GMT)?([+-]\d\d):?(\d\d)?)$"
SERIAL_DATE = r"[1-7]\d{4}(?:[.,]\d+)?"  # a spreadsheet's count of days, from 1927 to 2118
SUMMARY_LABEL = r"(?i)\b(?:(?:sub)?totals?|sum|summe|gesamt|somme|average|avg|mean|median|min(?:imum)?|max(?:imum)?)\b"
MAX_FILLED_FRACTION = 0.01  # of a table's cells
NUMERIC_DATE = r"\d+[-/.]\d+[-/.]\d+"


def find_table(path: Path, keyword: str = "") -> Path:
    """The file itself or, in a directory, the only CSV file with `keyword` in its name."""
    if not path.is_dir():
        return path
    tables = [file for file in path.iterdir() if re.search(rf"{keyword}.*\.csv", file.name.lower())]
    if len(tables) != 1:
        raise InputError(f"{path} has {len(tables)} files named *{keyword}*.csv; give --data the file itself")
    return tables[0]


def read_time_series(path: Path) -> pd.DataFrame:
    """A table of floats with a sorted, unique DatetimeIndex and upper-case column names.

    Time is a column of dates or timestamps, or the columns Year, Month, Day and Period (the hour, from 1).
    `attrs["units"]` maps each column to its cell in the row of units, if the file has one.
    """
    try:
        with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig") as file:
            lines = file.read().splitlines()
        separator = find_separator(lines)
        cells, units = split_units(drop_summary_rows(cells_under_header(lines, separator)))
        times, cells = take_times(cells)
        suggestion = "keep one row for each time, with any hours in a column named Period, or with their UTC offsets"
        reject(times.duplicated(), times, f"appears twice; {suggestion}")
        cells = fill_missing_cells(without_text_columns(cells).loc[times.sort_values().index])
        table = parse_numbers(cells, separator).set_axis(pd.DatetimeIndex(times[cells.index].to_numpy()))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    table.attrs["units"] = {name.upper(): units[name] for name in table if name in units}
    return table.rename(columns=str.upper)


def reject(is_bad: pd.Series, cells: pd.Series, complaint: str) -> None:
    """Name the first bad cell. Cells are indexed by line number, or by line number and column."""
    if is_bad.any():
        place = is_bad.idxmax()
        where = "line {}, column {!r}".format(*place) if isinstance(place, tuple) else f"line {place}"
        raise InputError(f"{where}: {str(cells[place])!r} {complaint}")


def find_separator(lines: list[str]) -> str:
    filled = [line for line in lines if line.strip()]
    # The comma comes last since it is also a decimal mark.
    return next((mark for mark in "\t;|" if 2 * sum(mark in line for line in filled) > len(filled)), ",")


def cells_under_header(lines: list[str], separator: str) -> pd.DataFrame:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {line: [cell.strip() for cell in row] for line, row in enumerate(reader, 1) if "".join(row).strip()}
    table = pd.DataFrame.from_dict(rows, orient="index", dtype="string").fillna("")
    header = find_stacked_header(table) or [find_header(rows)]
    table = table.loc[header[0] :]
    table = table.loc[:, (table != "").any()]
    names = table.loc[header].agg(" ".join).str.strip().str.lower()
    if len(header) > 1:
        names.iloc[0] = "date"
    if len(table) == len(header):
        raise InputError(f"there are no rows under the header on line {header[-1]}")
    if names.duplicated().any():
        name = names[names.duplicated()].iloc[0]
        raise InputError(f"line {header[0]} has two columns named {name!r}; give each column its own name")
    return table.drop(header).set_axis(list(names), axis=1)


def find_stacked_header(table: pd.DataFrame) -> list[int]:
    """The lines of a header of several rows, as pandas and yfinance save one, such as fields above tickers."""
    if table.shape[1] < 2:
        return []
    top = table.loc[:, (table != "").any()].head(20)
    first, others = top.iloc[:, 0].str.lower(), top.iloc[:, 1:]
    named = (others != "").all(axis=1) & ~first.str.contains(r"\d")
    for place in np.flatnonzero(first.isin(TIME_COLUMNS)):
        if (others.iloc[place] == "").all() and (above := named.iloc[max(place - 2, 0) : place]).any():
            return [*above.index[above], top.index[place]]
        if others.iloc[place].duplicated().any() and (named & (first == "")).iloc[place + 1 : place + 2].any():
            return list(top.index[place : place + 2])
    return []


def find_header(rows: dict[int, list[str]]) -> int:
    """The line that names a time column or, failing that, the last with several cells before the data begins."""
    filled = {line: [cell.lower() for cell in row if cell] for line, row in rows.items()}
    wide = {line: row for line, row in filled.items() if len(row) >= 2}
    worded = [line for line, row in wide.items() if not any(re.match(NUMERIC_DATE, cell) for cell in row)]
    named = [line for line in worded if {*TIME_COLUMNS, "day"} & set(wide[line])]
    if named:
        return named[0]
    data_start = next((line for line, row in wide.items() if all(re.search(r"\d", cell) for cell in row[:2])), 0)
    if not any(line < data_start for line in worded):
        raise InputError("found no header; put a row like 'Date,A,B' above the data, separated by , or ; or tabs")
    return max(line for line in worded if line < data_start)


def find_time_columns(cells: pd.DataFrame) -> list[str]:
    if set(CALENDAR_COLUMNS) <= set(cells):
        return CALENDAR_COLUMNS
    return [name for name in TIME_COLUMNS if name in cells] or [cells.columns[0]]


def join_time_cells(cells: pd.DataFrame) -> pd.Series:
    first, *others = names = find_time_columns(cells)
    separator = "-" if names == CALENDAR_COLUMNS else " "
    return cells[first].str.cat([cells[name] for name in others], separator) if others else cells[first]


def drop_summary_rows(cells: pd.DataFrame) -> pd.DataFrame:
    """Drops the rows that have a label such as 'Total' in place of a date, or beside an empty one."""
    dates = join_time_cells(cells)
    undated = cells[~dates.str.contains(r"\d")]
    labels = dates.copy()
    labels[undated.index] = [" ".join(row) for row in undated.to_numpy()]
    if line_numbers := cells.index[labels.str.contains(SUMMARY_LABEL)].tolist():
        print(f"ignoring the totals on lines {line_numbers}", file=sys.stderr)
    return cells.drop(line_numbers)


def split_units(cells: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """The data, and each column's unit from a first row that has neither a date nor a number."""
    if len(cells) < 2 or re.search(r"\d", join_time_cells(cells.head(1)).iloc[0]):
        return cells, {}
    if cells.iloc[0].str.fullmatch(r"\W*\d[\d\W]*").any():
        return cells, {}
    print(f"reading line {cells.index[0]} as a row of units", file=sys.stderr)
    return cells.iloc[1:], cells.iloc[0].to_dict()


def take_times(cells: pd.DataFrame) -> tuple[pd.Series, pd.DataFrame]:
    """Each row's time, and the other columns."""
    if cells.empty:
        raise InputError("there are no rows of data under the header")
    used, dates = find_time_columns(cells), join_time_cells(cells)
    suggestion = "write dates as YYYY-MM-DD, or remove the row if it holds totals, units or a note"
    reject(~dates.str.contains(r"\d"), dates, f"is not a date; {suggestion}")
    times = parse_serial_dates(dates) if dates.str.fullmatch(SERIAL_DATE).mean() > 0.5 else parse_dates(dates)
    for name in ("period", "hour"):
        if name in cells and (times == times.dt.normalize()).all():
            hours = pd.to_numeric(cells[name], errors="coerce")
            reject(~hours.isin(range(25)), cells[name], f"is not an hour; number {name!r} from 1 to 24")
            times, used = times + pd.to_timedelta(hours - min(hours.min(), 1), unit="h"), [*used, name]
    for name, column in cells.items():
        if column.str.fullmatch(r"\d{1,9}").all():
            numbers = column.astype(int)
            counts_rows = numbers.min() <= 1 and (np.diff(np.sort(numbers)) == 1).all()
            if counts_rows or re.fullmatch(CALENDAR_PARTS, name):
                used = [*used, name]
    return times, cells.drop(columns=used)


def parse_serial_dates(cells: pd.Series) -> pd.Series:
    """Days since the end of 1899, as Excel, LibreOffice and Google Sheets count them. A fraction is the time of day."""
    reject(~cells.str.fullmatch(SERIAL_DATE), cells, "is not a serial date like the others; write dates as YYYY-MM-DD")
    days = pd.to_numeric(cells.str.replace(",", ".")).astype(float)
    times = pd.to_datetime(days, unit="D", origin="1899-12-30").dt.round("min")
    print(f"reading the dates as a spreadsheet's serial numbers, from {times.min():%Y-%m-%d}", file=sys.stderr)
    return times


def parse_dates(cells: pd.Series) -> pd.Series:
    """Daily rows keep the clock's time. Finer ones with UTC offsets go to standard time, which has no repeated hour."""
    times = parse_clock_times(cells.str.replace(UTC_OFFSET, "", regex=True))
    if not times.dt.normalize().duplicated().any():
        return times
    hours, minutes = (part.fillna("0").astype(int) for _, part in cells.str.extract(UTC_OFFSET).items())
    offsets = 60 * hours + minutes.where(hours >= 0, -minutes)
    return times - pd.to_timedelta(offsets - offsets.min(), unit="min")


def parse_clock_times(cells: pd.Series) -> pd.Series:
    """Try the spellings that the first date could have; exactly one reading must fit every row."""
    first = cells.iloc[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        spellings = [guess_datetime_format(first, dayfirst=dayfirst) for dayfirst in (False, not first[:4].isdigit())]
    if not any(spellings):
        spellings = ["%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y"]  # pandas guesses no two-digit years
    spellings += [spelling.replace("%B", "%b") for spelling in spellings if spelling]  # "May" is both
    readings = [pd.to_datetime(cells, format=spelling, errors="coerce") for spelling in spellings if spelling]
    best = max(readings, key=pd.Series.count)
    reject(best.isna(), cells, "is not a date, or not spelled like the others; write dates as YYYY-MM-DD")
    for reading in readings:
        if reading.notna().all():
            reject(reading != best, cells, "could be day-first or month-first; write dates as YYYY-MM-DD")
    return best


def without_text_columns(table: pd.DataFrame) -> pd.DataFrame:
    def is_text(cells: pd.Series) -> bool:
        return not cells.str.match(r"\W*\d").any() and not cells.str.lower().isin(MISSING).all()

    if names := [name for name, cells in table.items() if is_text(cells)]:
        print(f"ignoring the text columns {names}", file=sys.stderr)
    return table.drop(columns=names)


def fill_missing_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Drops the rows with no value, such as holidays. A rare, isolated gap repeats the neighbouring value."""
    is_missing = table.apply(lambda cells: cells.str.lower().isin(MISSING))
    has_values = ~is_missing.all(axis=1)
    table, is_missing = table[has_values], is_missing[has_values]
    if table.empty:
        raise InputError("there are no columns of numbers beside the dates")
    has_too_many = is_missing.sum(axis=None) > max(1, MAX_FILLED_FRACTION * table.size)
    is_unfillable = is_missing & (is_missing.shift(fill_value=len(table) == 1) | has_too_many)
    reject(is_unfillable.stack(), table.stack(), "is a missing value; fill it in, or remove its row or column")
    for row_index, column_index in np.argwhere(is_missing):
        neighbour = "previous" if row_index else "next"
        where = f"line {table.index[row_index]}, column {table.columns[column_index]!r}"
        print(f"{where} is a missing value; repeating the {neighbour} one", file=sys.stderr)
    return table.mask(is_missing).ffill().bfill()


def parse_numbers(table: pd.DataFrame, separator: str) -> pd.DataFrame:
    """Read 1,234.5 or 1.234,5, whichever fits every cell."""
    cells = table.stack()
    bare = cells.str.replace("[$€£'\\s\u00a0\u202f]", "", regex=True)

    def read(decimal: str, thousands: str) -> pd.Series:
        fits = bare.str.fullmatch(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)([{decimal}]\d*)?([eE][+-]?\d+)?")
        plain = bare.where(fits).str.replace(thousands, "").str.replace(decimal, ".")
        return pd.to_numeric(plain, errors="coerce").astype(float)

    numbers = read(".", ",")
    if separator != "," or numbers.isna().any():
        with_decimal_comma = read(",", ".")
        if numbers.notna().all() and with_decimal_comma.notna().all():
            reject(numbers != with_decimal_comma, cells, "could hold a decimal or a thousands mark; save it as 1234.50")
        numbers = max(numbers, with_decimal_comma, key=pd.Series.count)
    reject(numbers.isna(), cells, "is not a number, or not spelled like the others; write numbers as 1234.50")
    return pd.DataFrame(numbers.to_numpy().reshape(table.shape), columns=table.columns)
