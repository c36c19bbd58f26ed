"""Daily returns, cut into windows of past and future that never cross a split."""

import importlib.metadata
import re
from pathlib import Path

import pandas as pd
import torch

from ..common import InputError
from ..common.tables import find_table, read_time_series

PAST, FUTURE = 120, 120
PAPER_PREFERRED = ["AAPL", "MSFT", "AMZN", "TSLA", "GOOGL"]
MIN_DAYS = 5 * (PAST + FUTURE) + 1  # the shortest split is a fifth of the days
CLOSES = [r"ADJ(USTED)?[\W_]*CLOSE|ADJUSTED", r"CLOSE\W*LAST|CLOSE|LAST", "PRICE"]  # the best first
QUOTE_FIELDS = r"(ADJ(USTED)?[\W_]*)?(OPEN|HIGH|LOW|VOLUME|VOL)|DIVIDENDS|STOCK SPLITS|CAPITAL GAINS"


def read_returns(path: Path | None) -> pd.DataFrame:
    prices = read_sample_prices() if path is None else closing_prices(read_time_series(find_table(path)), path)
    if len(prices) < MIN_DAYS or prices.shape[1] < 2:
        raise InputError(f"{path} has {len(prices)} days of {prices.shape[1]} assets; give at least {MIN_DAYS} of 2")
    if (prices <= 0).any(axis=None):
        day, ticker = prices.stack().idxmin()
        raise InputError(f"{path}: {ticker} is {prices.loc[day, ticker]:g} on {day:%Y-%m-%d}; give prices, all above 0")
    if prices.index.diff().median() != pd.Timedelta(days=1):
        raise InputError(f"{path}: rows are typically {prices.index.diff().median()} apart; give one row a trading day")
    return prices.sort_index(axis=1).pct_change().iloc[1:]


def read_sample_prices() -> pd.DataFrame:
    """skfolio's S&P 500 sample. The package is installed without its dependencies, so it is not imported."""
    try:
        path = importlib.metadata.distribution("skfolio").locate_file("skfolio/datasets/data/sp500_dataset.csv.gz")
    except importlib.metadata.PackageNotFoundError:
        raise InputError("the sample prices are missing; run `pip install --no-deps skfolio`, or give --data") from None
    return pd.read_csv(path, index_col=0, parse_dates=True)


def closing_prices(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """One column for each asset, from a table that may also have opening prices, highs, lows and volumes."""

    def assets_with(field: str) -> dict[str, str]:
        """The columns such as 'CLOSE', 'AAPL.CLOSE' or 'CLOSE_AAPL', each with what is left of its name."""
        word = re.compile(rf"(?<![A-Z0-9])({field})(?![A-Z0-9])")
        return {name: word.sub("", name).strip(" _.-:/,'()") for name in table if word.search(name)}

    closes = next(filter(None, map(assets_with, CLOSES)), {})
    if not closes and len(assets_with(QUOTE_FIELDS)) < 3:  # LOW and OPEN are tickers too
        return table
    if len(set(closes.values()) - {""}) < max(len(closes), 2):
        found = ", ".join(table.columns[:6]).title()
        raise InputError(f"{path} has quotes of one asset ({found}); give a column of closing prices for each asset")
    assets = set(closes.values())
    if strays := [name for name in table if name not in assets_with("|".join([*CLOSES, QUOTE_FIELDS]))]:
        raise InputError(f"{path}: {strays[0]} stands beside quotes of {min(assets)}; name every column alike")
    return table[list(closes)].rename(columns=closes)


def preferred_mask(tickers: pd.Index, requested: list[str] | None) -> torch.Tensor:
    """By default, those of the paper's five stocks that the table has."""
    selected = [ticker for ticker in PAPER_PREFERRED if ticker in tickers] if requested is None else requested
    if not selected or not set(selected) <= set(tickers):
        missing = ", ".join(ticker for ticker in requested or PAPER_PREFERRED if ticker not in tickers)
        raise InputError(f"the table lacks {missing}; give --preferred some of its columns, such as {tickers[0]}")
    return torch.tensor(tickers.isin(selected))


def split_by_time(returns: pd.DataFrame) -> dict[str, pd.DataFrame]:
    validation_start, test_start = len(returns) * 55 // 100, len(returns) * 75 // 100
    return dict(
        train=returns.iloc[:validation_start],
        validation=returns.iloc[validation_start:test_start],
        test=returns.iloc[test_start:],
    )


def windows(returns: pd.DataFrame, stride: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Past and future returns, each (window, asset, day)."""
    days = torch.tensor(returns.to_numpy(dtype="float32").copy(), device=device)
    return days.unfold(0, PAST + FUTURE, stride).split([PAST, FUTURE], dim=-1)
