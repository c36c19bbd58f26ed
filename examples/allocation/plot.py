"""Each seed's cost, and its largest excess over a limit."""

from matplotlib.figure import Figure

MIN_EXCESS = 1e-8  # a logarithmic axis has no 0


def plot_runs(runs: dict[str, list[dict]], greedy_cost: float) -> Figure:
    figure = Figure((9, 3.2), layout="constrained")
    costs, excesses = figure.subplots(1, 2)
    for name, own in runs.items():
        costs.plot([name] * len(own), [run["loss_after"] for run in own], "o", alpha=0.7)
        excesses.semilogy(
            [name] * len(own), [max(run["training_violation"], MIN_EXCESS) for run in own], "o", alpha=0.7
        )
    costs.axhline(greedy_cost, color="black", linestyle="--", label="greedy rule")
    costs.set(ylabel="Test cost per step", xmargin=0.2)
    excesses.set(ylabel="Largest excess in training", xmargin=0.2)
    costs.legend()
    return figure
