"""The cost of a day's operation, solved by HiGHS: a MILP when it picks the schedule, an LP when given one."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pandas as pd

from .fleet import HOURS, commitment_rules

IMBALANCE_PRICE = 1000.0  # $/MWh, about 40 times the mean cost of generation
RESERVE_PRICE = 100.0
RESERVE_SHARE = 0.03
MIP_GAP = 0.002


@dataclass
class Operation:
    schedule: np.ndarray  # (unit, [on, start, stop], hour)
    output: np.ndarray  # (unit, hour), MW
    cost: float
    unserved: float  # MWh
    seconds: float


def operate(fleet: pd.DataFrame, load: np.ndarray, schedule: np.ndarray | None = None) -> Operation:
    """Serve `load` at least cost, under the given schedule or else the best one."""

    def column(values):
        return np.array(list(values), dtype=float)[:, None]

    if schedule is None:
        rules = commitment_rules(fleet)
        x = cp.Variable(len(rules["lower"]), integer=True, bounds=[rules["lower"], rules["upper"]])
        rows = [rules["A_eq"] @ x == rules["b_eq"], rules["A_le"] @ x <= rules["b_le"]]
    else:
        x, rows = cp.Constant(schedule.ravel()), []
    by_unit = x.reshape((len(fleet), 3 * HOURS), order="C")
    on, start = by_unit[:, :HOURS], by_unit[:, HOURS : 2 * HOURS]

    # Output above the minimum is split over the segments of each unit's convex cost curve.
    megawatts, dollars = (
        np.array([[point[key] for point in curve] for curve in fleet.piecewise_production]) for key in ("mw", "cost")
    )
    widths, prices = np.diff(megawatts), np.diff(dollars) / np.diff(megawatts)
    segments = [cp.Variable(on.shape, nonneg=True) for _ in widths.T]
    rows += [segment <= cp.multiply(column(width), on) for segment, width in zip(segments, widths.T)]
    above_minimum = sum(segments)
    output = cp.multiply(column(fleet.power_output_minimum), on) + above_minimum

    rise = cp.diff(above_minimum, axis=1)
    rows += [
        rise <= cp.multiply(column(fleet.ramp_up_limit), on[:, 1:]),
        -rise <= cp.multiply(column(fleet.ramp_down_limit), on[:, :-1]),
    ]

    unserved, surplus, missing_reserve = (cp.Variable(HOURS, nonneg=True) for _ in range(3))
    rows += [
        cp.sum(output, axis=0) + unserved - surplus == load,
        fleet.power_output_maximum.to_numpy() @ on + missing_reserve >= (1 + RESERVE_SHARE) * load,
    ]

    cost = (
        cp.sum(dollars[:, 0] @ on)
        + cp.sum(np.array([steps[0]["cost"] for steps in fleet.startup]) @ start)
        + sum(cp.sum(price @ segment) for segment, price in zip(segments, prices.T))
        + IMBALANCE_PRICE * cp.sum(unserved + surplus)
        + RESERVE_PRICE * cp.sum(missing_reserve)
    )
    problem = cp.Problem(cp.Minimize(cost), rows)
    problem.solve(solver=cp.HIGHS, mip_rel_gap=MIP_GAP)
    return Operation(
        schedule=x.value.round().reshape(len(fleet), 3, HOURS),
        output=output.value,
        cost=float(problem.value),
        unserved=float(unserved.value.sum()),
        seconds=problem.solver_stats.solve_time,
    )
