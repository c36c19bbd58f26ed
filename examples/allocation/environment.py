"""Queues that share resources. An action gives each queue a service rate, within limits that change at every step."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import glinsat

from ..common import InputError

EPISODE_LENGTH = 50
PERSISTENCE = 0.9  # of the logarithm of each demand, and of each resource's availability
DEMAND_SPREAD, ARRIVAL_SPREAD = 0.4, 0.3  # standard deviations of logarithms
MIN_AVAILABILITY = 0.6  # as a fraction of the capacity
MAX_BACKLOG = 3.0  # work beyond it is dropped, and charged once
DROP_COST = 10.0


class Task(NamedTuple):
    usage: np.ndarray  # (resources, queues): what one unit of service takes
    capacity: np.ndarray  # (resources,)
    demand: np.ndarray  # (queues,): the median work that arrives in a step
    weight: np.ndarray  # (queues,): the cost of a backlog of 1 for a step


def build_default_task() -> Task:
    """Eight services on two racks, which share staff, power and a network link."""
    staff, racks = [1] * 8, [[1] * 4 + [0] * 4, [0] * 4 + [1] * 4]
    power, link = [2, 0.5, 1, 0.5, 2, 0.5, 1, 0.5], [0, 1, 0, 2, 0, 1, 0, 2]
    demand, weight = [0.3, 0.2, 0.25, 0.15, 0.2, 0.3, 0.15, 0.2], [3, 1, 2, 1, 1, 2, 3, 1]
    return Task(
        np.array([staff, *racks, power, link]), np.array([2.6, 1.5, 1.5, 2.7, 1.9]), *np.array([demand, weight])
    )


def read_task(path: Path) -> Task:
    try:
        with np.load(path) as file:
            task = Task(*(file[name].astype(float) for name in Task._fields))
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} must be an .npz file with the numeric arrays {', '.join(Task._fields)}") from None
    if task.usage.ndim != 2 or not task.usage.size or not (np.isfinite(task.usage) & (task.usage >= 0)).all():
        raise InputError(f"{path}: usage must be a matrix (resources, queues) of finite numbers that are at least 0")
    resource_count, queue_count = task.usage.shape
    for name, length in dict(capacity=resource_count, demand=queue_count, weight=queue_count).items():
        values = getattr(task, name)
        if values.shape != (length,) or not (np.isfinite(values) & (values > 0)).all():
            raise InputError(f"{path}: {name} must hold {length} positive numbers; got shape {values.shape}")
    return task


class Environment(nn.Module):
    """A state has each queue's backlog, then standard normal factors for its demand and for each resource."""

    def __init__(self, task: Task):
        super().__init__()
        for name, values in task._asdict().items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.resource_count, self.queue_count = task.usage.shape
        self.state_size = 2 * self.queue_count + self.resource_count
        self.constraints = glinsat.Constraints(A_le=task.usage, b_le=task.capacity, lower=0, upper=1)

    def draw_states(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        factors = self._draw_noise(count, self.queue_count + self.resource_count, generator)
        return nn.functional.pad(factors, (self.queue_count, 0))

    def get_limits(self, state: Tensor) -> Tensor:
        return self.capacity * (MIN_AVAILABILITY + (1 - MIN_AVAILABILITY) * state[:, -self.resource_count :].sigmoid())

    def predict_work(self, state: Tensor) -> Tensor:
        """The backlog and the median arrivals."""
        return state[:, : self.queue_count] + self._get_demand(state)

    def compute_excess(self, state: Tensor, action: Tensor) -> Tensor:
        return (action @ self.usage.T - self.get_limits(state)).relu()

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """The next state and the cost. It serves any action, so the caller must see to the limits."""
        count, noise = self.queue_count, self._draw_noise(len(state), self.state_size, generator)
        arrivals = self._get_demand(state) * (ARRIVAL_SPREAD * noise[:, :count]).exp()
        work = (state[:, :count] + arrivals - action).relu()
        backlog = work.clamp_max(MAX_BACKLOG)
        factors = PERSISTENCE * state[:, count:] + (1 - PERSISTENCE**2) ** 0.5 * noise[:, count:]
        cost = (backlog + DROP_COST * (work - backlog)) @ self.weight / self.weight.sum()
        return torch.cat([backlog, factors], 1), cost

    def _get_demand(self, state: Tensor) -> Tensor:
        return self.demand * (DEMAND_SPREAD * state[:, self.queue_count : 2 * self.queue_count]).exp()

    def _draw_noise(self, count: int, size: int, generator: torch.Generator | None) -> Tensor:
        return torch.randn(count, size, generator=generator).to(self.usage.device)
