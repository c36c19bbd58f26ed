"""Write an example's results and print their summary."""

import json
from pathlib import Path
from statistics import fmean

import pandas as pd
from matplotlib.figure import Figure


def over_runs(runs: list[dict], *keys: str) -> dict:
    """The mean of each named figure over several networks, and their worst violation."""
    means = {key: fmean(run[key] for run in runs) for key in keys}
    return means | dict(max_violation=max(run["max_violation"] for run in runs))


def summarize(runs: list[dict]) -> dict:
    """The figures that head every metrics.json."""
    return over_runs(runs, "loss_before", "loss_after", "layer_share") | dict(engine=runs[0]["engine"])


def report(out: Path, metrics: dict, comparison: dict[str, dict], figure: Figure, picture: str) -> None:
    """`comparison` has one row of figures for each method; it is printed as a table."""
    (out / "metrics.json").write_text(json.dumps(metrics, indent=2, allow_nan=False) + "\n")
    figure.savefig(out / picture, dpi=90)
    print(pd.DataFrame(comparison, dtype=float).T.to_string(float_format="{:.4g}".format, na_rep="-"))
    print(f"held-out loss: {metrics['loss_before']:.4f} before training, {metrics['loss_after']:.4f} after")
    print(f"worst violation: {metrics['max_violation']:.1e}")
    print(f"engine: {metrics['engine']}")
    print(f"saved {out / picture} and {out / 'metrics.json'}")
