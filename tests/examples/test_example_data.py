"""Users' files, and the splits that keep test data out of training."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from examples.common import InputError
from examples.matching.features import pixel_patches
from examples.matching.pairs import Pairs
from examples.matching.views import read_directory_groups
from examples.portfolio.prices import preferred_mask, read_returns, split_by_time, windows
from examples.tsp.maps import read_cities, tsplib_maps
from examples.unit_commitment.loads import read_days, split_days

CPU = torch.device("cpu")


def write_tsplib(path, count, header="NAME: line\nDIMENSION: {count}\nNODE_COORD_SECTION\n"):
    path.write_text(header.format(count=count) + "".join(f"{i + 1} {i} {2 * i}\n" for i in range(count)) + "EOF\n")
    return path


def test_tsplib_cities_are_scaled_without_distortion(tmp_path):
    write_tsplib(tmp_path / "small.tsp", 5)
    write_tsplib(tmp_path / "LINE.TSP", 30, header="name : line\r\n\r\nnode_coord_section\r\n")
    maps = tsplib_maps(tmp_path, count=3)
    assert maps.amax(1).tolist() == [[0.5, 1.0]] * 3


@pytest.mark.parametrize("note", ["COMMENT: half thereof", "NAME: eof", "COMMENT: see NODE_COORD_SECTION", "My map"])
def test_tsplib_keywords_count_only_at_the_start_of_a_line(tmp_path, note):
    path = write_tsplib(tmp_path / "line.tsp", 25, note + "\nDIMENSION : {count}\nNODE_COORD_SECTION\n")
    assert read_cities(path).tolist() == [[i, 2 * i] for i in range(25)]


@pytest.mark.parametrize(
    "count, header, cause",
    [
        (5, "NODE_COORD_SECTION\n", "at least 20"),
        (25, "DIMENSION: 26\nNODE_COORD_SECTION\n", "DIMENSION is 26 but 25"),
        (25, "EDGE_WEIGHT_SECTION\n", "needs coordinates"),
    ],
)
def test_unusable_tsplib_files(tmp_path, count, header, cause):
    with pytest.raises(InputError, match=cause):
        read_cities(write_tsplib(tmp_path / "bad.tsp", count, header))


def test_no_window_crosses_a_split():
    day_numbers = pd.DataFrame({"A": np.arange(1300.0)})
    train, validation, test = (torch.cat(windows(days, 1, CPU), -1) for days in split_by_time(day_numbers).values())
    assert train.max() < validation.min() < validation.max() < test.min()


@pytest.mark.parametrize(
    "rows, frequency, price, cause",
    [(300, "B", 1, "at least 1201"), (1300, "W", 1, "one row a trading day"), (1300, "B", -1, "all above 0")],
)
def test_unusable_prices(tmp_path, rows, frequency, price, cause):
    pd.DataFrame({"A": 1, "B": price}, pd.date_range("1990", periods=rows, freq=frequency)).to_csv(tmp_path / "p.csv")
    with pytest.raises(InputError, match=cause):
        read_returns(tmp_path / "p.csv")


PRICES = pd.DataFrame(
    np.random.default_rng(0).uniform(9, 11, (1300, 3)).round(2),
    pd.bdate_range("2001", periods=1300, name="Date"),
    ["KO", "LOW", "OPEN"],
)
FIELDS = {"Open": PRICES + 1, "High": PRICES + 2, "Close": PRICES + 0.5, "Adj Close": PRICES, "Volume": 0 * PRICES}
QUOTES = pd.concat({field: table.set_axis(list("ABC"), axis=1) for field, table in FIELDS.items()}, axis=1)
QUOTES = QUOTES.rename_axis(columns=["Price", "Ticker"])


@pytest.mark.parametrize(
    "text",
    [
        PRICES.to_csv(),
        PRICES.tz_localize("America/New_York").to_csv(),
        QUOTES.to_csv(),
        QUOTES.swaplevel(axis=1).to_csv(),
        QUOTES.reset_index().to_csv(index=False),
        QUOTES.set_axis([f"{ticker}.{field}" for field, ticker in QUOTES], axis=1).to_csv(),
        QUOTES.set_axis(QUOTES.columns.to_flat_index(), axis=1).to_csv(),
    ],
    ids=["tickers like fields", "offsets", "yfinance", "by ticker", "two rows", "suffixes", "pairs"],
)
def test_quotes_give_the_adjusted_closes(tmp_path, text):
    (tmp_path / "p.csv").write_text(text, newline="")
    returns = read_returns(tmp_path / "p.csv")
    np.testing.assert_allclose(returns, PRICES.pct_change().iloc[1:])
    assert list(returns) in (list(PRICES), list("ABC")) and returns.index.equals(PRICES.index[1:])


@pytest.mark.parametrize("quotes", [QUOTES.xs("A", axis=1, level=1), QUOTES.loc[:, (slice(None), "A")]])
def test_quotes_of_one_asset_are_not_several_assets(tmp_path, quotes):
    quotes.to_csv(tmp_path / "p.csv")
    with pytest.raises(InputError, match="quotes of one asset"):
        read_returns(tmp_path / "p.csv")


@pytest.mark.parametrize("zone, start", [("Europe/Paris", "2020-10-22"), ("America/St_Johns", "2020-03-05")])
def test_load_across_a_clock_change(tmp_path, zone, start):
    standard = {"Europe/Paris": "+01:00", "America/St_Johns": "-03:30"}[zone]
    times = pd.date_range(f"{start} 00:00{standard}", periods=6 * 24, freq="h").tz_convert(zone)
    load = 100 + np.arange(6 * 24)
    pd.DataFrame({"Hour": times.hour, "Load": load}, times.rename("Time")).to_csv(tmp_path / "load.csv")
    assert read_days(tmp_path).tolist() == load.reshape(6, 24).tolist()


@pytest.mark.parametrize("columns", [["Load", "Wind"], ["North", "Temp (C)"]])
def test_other_quantities_are_not_summed_into_the_load(tmp_path, columns):
    pd.DataFrame(5.5, pd.date_range("2020", periods=200, freq="h"), columns).to_csv(tmp_path / "load.csv")
    with pytest.raises(InputError, match="seems not to be load"):
        read_days(tmp_path)


def test_preferred_group():
    assert preferred_mask(pd.Index(["KO", "AAPL"]), None).tolist() == [False, True]
    with pytest.raises(InputError, match="lacks PEP; give --preferred"):
        preferred_mask(pd.Index(["KO", "AAPL"]), ["KO", "PEP"])


def test_load_is_summed_by_hour_and_split_by_day(tmp_path):
    times = pd.date_range("2020-03-01", "2020-03-07 05:00", freq="30min")
    pd.DataFrame({"north": times.day, "south": 10}, times).to_csv(tmp_path / "load.csv")
    (tmp_path / "wind.csv").touch()
    with pytest.raises(InputError, match="has 2 files"):
        read_returns(tmp_path)
    days = read_days(tmp_path)
    assert days.tolist() == [[10 + day] * 24 for day in range(1, 7)]
    splits = split_days(days, 100, dict(train=4, validation=1, test=1), seed=0)
    assert len({curve[0] for curves in splits.values() for curve in curves}) == 6


def test_pairs_from_a_directory_are_ragged_with_outliers_on_both_sides(tmp_path):
    landmarks = [[4 * i, 2 * i] for i in range(1, 9)]
    for shade in range(10):
        Image.new("L", (40, 20), shade).save(tmp_path / f"{shade}.png")
    entries = [dict(cls="grey", image=f"{shade}.png", kpts=landmarks) for shade in range(10)]
    (tmp_path / "keypoints.json").write_text(json.dumps(entries))
    splits = read_directory_groups(tmp_path)
    assert sorted(view.image.max() for groups in splits.values() for view in groups[0]) == list(range(10))

    torch.manual_seed(0)
    batch = Pairs(splits["train"], pixel_patches, CPU).draw(32)
    sizes = batch.present.sum(2)
    assert len(sizes.unique()) > 1 and len(batch.match_counts.unique()) > 1
    assert (sizes > batch.match_counts[:, None]).all()
    pair, left, right = batch.truth.nonzero().T
    assert torch.equal(batch.points[pair, 0, left], batch.points[pair, 1, right])

    (tmp_path / "keypoints.json").write_text(json.dumps(entries[:3]))
    with pytest.raises(InputError, match="class 'grey' has 3 images"):
        read_directory_groups(tmp_path)
