"""Round a network's schedules, dispatch those that obey the rules, and compare them with the MILP's."""

import numpy as np
import pandas as pd
import torch

import glinsat

from ..common.timing import synchronized_time
from .dispatch import Operation, operate
from .fleet import HOURS, schedule_from
from .model import Scheduler


@torch.no_grad()
def evaluate(
    model: Scheduler, constraints: glinsat.Constraints, fleet: pd.DataFrame, loads: np.ndarray, optima: list[Operation]
) -> tuple[dict, dict[int, Operation]]:
    """The measures, and the operation of each day whose rounded schedule is feasible."""
    started = synchronized_time()
    soft = model(model.mean.new_tensor(loads))
    network_seconds = (synchronized_time() - started) / len(loads)

    on = soft.unflatten(1, (len(fleet), 3, HOURS))[:, :, 0].round()
    schedules = schedule_from(on.cpu().numpy(), fleet)
    feasible = constraints.violation(torch.tensor(schedules).flatten(1)) == 0
    operations = {day: operate(fleet, loads[day], schedules[day]) for day in np.flatnonzero(feasible.numpy())}
    for operation in operations.values():
        operation.seconds += network_seconds
    return compare(operations, optima) | dict(max_violation=constraints.violation(soft).max().item()), operations


def compare(operations: dict[int, Operation], optima: list[Operation]) -> dict:
    """Costs are over the feasible days only, since the others cannot be run."""
    measures = dict(feasible_share=len(operations) / len(optima))
    if operations:
        gaps = [operation.cost / optima[day].cost - 1 for day, operation in operations.items()]
        measures |= dict(
            mean_cost=np.mean([operation.cost for operation in operations.values()]),
            mean_cost_gap=np.mean(gaps),
            worst_cost_gap=max(gaps),
            unserved_mwh=np.mean([operation.unserved for operation in operations.values()]),
            seconds=np.mean([operation.seconds for operation in operations.values()]),
        )
    return measures
