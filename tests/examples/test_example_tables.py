"""Tables as people save them give the clean table's values, or a message that names the cause."""

import gzip

import pandas as pd
import pytest

from examples.common import InputError
from examples.common.tables import read_time_series
from examples.unit_commitment.loads import read_days

CLEAN = "Date,AAPL,KO\n2020-05-12,1234.5,40\n2020-06-13,1240.25,41.5\n"
EXPECTED = pd.DataFrame({"AAPL": [1234.5, 1240.25], "KO": [40, 41.5]}, pd.to_datetime(["2020-05-12", "2020-06-13"]))


def with_dates(first: str, second: str) -> str:
    return CLEAN.replace("2020-05-12", first).replace("2020-06-13", second)


SAME = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": "Datum;AAPL;KO\n12.05.2020;1.234,5;40\n13.06.2020;1.240,25;41,5\n",
    "lower case and spaces": CLEAN.lower().replace(",", " , "),
    "title": "Prices, in dollars,\nExported,2020-07-01,\n,,\n" + CLEAN,
    "empty rows and a trailing separator": CLEAN.replace("\n", ",\n\n,,,\n"),
    "currency": CLEAN.replace("1234.5", '"$1,234.50"'),
    "unnamed dates": CLEAN.replace("Date", ""),
    "row numbers": ",Date,AAPL,KO\n0,2020-05-12,1234.5,40\n1,2020-06-13,1240.25,41.5\n",
    "newest first with notes": "AAPL,KO,Note,DATE\n1240.25,41.5,,2020-06-13\n1234.5,40,checked,2020-05-12\n",
    "month first": with_dates("5/12/2020", "6/13/2020"),
    "day first": with_dates("12/05/2020", "13/06/2020"),
    "two-digit years": with_dates("5/12/20", "6/13/20"),
    "month names": with_dates("12 May 2020", "13 Jun 2020"),
    "compact dates": with_dates("20200512", "20200613"),
    "named row numbers": "Unnamed: 0,Date,AAPL,KO\n0,2020-05-12,1234.5,40\n1,2020-06-13,1240.25,41.5\n",
    "parts of the date": "Date,Month,Weekday,AAPL,KO\n2020-05-12,5,2,1234.5,40\n2020-06-13,6,6,1240.25,41.5\n",
    "names above the date's own row": CLEAN.replace("Date,AAPL,KO", "Ticker,AAPL,KO\nDate,,"),
    "serial dates": with_dates("43963", "43995"),
    "unnamed serial dates with decimals": with_dates("43963.00", "43995.00").replace("Date", ""),
    "totals": CLEAN + "Total,2474.75,81.5\nAVERAGE:,1237.4,40.75\n",
    "a subtotal": CLEAN.replace("2020-06-13", "May 2020 total,1234.5,40\n2020-06-13"),
    "totals beside no date": "Note,Date,AAPL,KO\na,2020-05-12,1234.5,40\nb,2020-06-13,1240.25,41.5\nSum,,1,2\n",
    "units": CLEAN.replace("KO\n", "KO\n,USD,USD\n"),
    "units under every name": CLEAN.replace("KO\n", "KO\nyyyy-mm-dd,[$],1000 EUR\n"),
    "a holiday": CLEAN + "2020-05-25,null,\n",
    "time zones": with_dates("2020-05-12 00:00:00-05:00", "2020-06-13 00:00:00-04:00"),
}
REFUSED = {
    "line 2: '01/02/2020' could be day-first or month-first": with_dates("01/02/2020", "01/03/2020"),
    "line 2, column 'a': '1,234' could hold a decimal or a thousands mark": "Date;A\n2020-01-01;1,234\n",
    "line 2, column 'ko': 'n/a' is a missing value": CLEAN.replace(",40", ",n/a").replace("41.5", "n/a"),
    "line 3, column 'ko': '' is a missing value": CLEAN.replace("41.5", "") + "2020-06-14,1,\n",
    "line 2, column 'ko': 'closed' is not a number": CLEAN.replace(",40", ",closed"),
    "line 4: '' is not a date.*totals": CLEAN + ",1,2\n",
    "line 2: '' is not a date": CLEAN.replace("2020-05-12", ""),
    "line 4: '2020-06-14' is not a serial date": with_dates("43963", "43995") + "2020-06-14,1,2\n",
    "line 3: .* appears twice": with_dates("2020-05-12", "2020-05-12"),
    "two columns named 'aapl'": CLEAN.replace("KO", "aapl"),
    "found no header": CLEAN.split("\n", 1)[1],
    "no rows under the header": "Date,AAPL\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content: bytes, name: str = "table.csv") -> pd.DataFrame:
        (tmp_path / name).write_bytes(content)
        return read_time_series(tmp_path / name)

    return read


@pytest.mark.parametrize("form", SAME)
def test_same_values(read, form):
    assert read(SAME[form].encode()).to_dict() == EXPECTED.to_dict()


def test_an_isolated_gap_repeats_the_earlier_value_with_a_notice(read, capsys):
    table = read(b"Date,A,B\n2020-01-03,7,30\n2020-01-02,6,\n2020-01-01,5,10\n")
    assert table.to_numpy().tolist() == [[5, 10], [6, 10], [7, 30]]
    assert "line 3, column 'b' is a missing value" in capsys.readouterr().err
    assert read(CLEAN.replace(",40", ",").encode())["KO"].tolist() == [41.5, 41.5]


def test_a_serial_date_with_a_fraction_has_a_time_of_day(read):
    table = read(b"Date;A\n43963,04167;7\n43963,5;8\n")
    assert list(table.index) == [pd.Timestamp("2020-05-12 01:00"), pd.Timestamp("2020-05-12 12:00")]


def test_loads_in_different_units_are_not_summed(tmp_path):
    (tmp_path / "load.csv").write_text("Date,North,South\n,MW,kW\n2020-01-01,7,2000\n")
    with pytest.raises(InputError, match="units differ"):
        read_days(tmp_path / "load.csv")


def test_gzip(read):
    assert read(gzip.compress(CLEAN.encode()), "table.csv.gz").to_dict() == EXPECTED.to_dict()


@pytest.mark.parametrize("header, first_hour", [("Period", 1), ("hour", 0)])
def test_calendar_columns(read, header, first_hour):
    table = read(f"Year,Month,Day,{header},1,2\n2020,1,2,{first_hour},5,6\n2020,1,2,{first_hour + 23},7,8\n".encode())
    assert table.sum(axis=1).to_dict() == {pd.Timestamp("2020-01-02"): 11, pd.Timestamp("2020-01-02 23:00"): 15}


@pytest.mark.parametrize("cause", REFUSED)
def test_the_cause_is_named(read, cause):
    with pytest.raises(InputError, match=cause):
        read(REFUSED[cause].encode())


def test_another_encoding_is_named(read):
    with pytest.raises(InputError, match="save it as 'CSV UTF-8'"):
        read(CLEAN.encode("utf-16"))
