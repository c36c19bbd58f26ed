"""The searches and formulations that the examples' figures rest on, against brute force."""

from itertools import groupby, permutations

import numpy as np
import pytest
import torch

import glinsat
from examples.tsp.maps import uniform_maps
from examples.tsp.model import CITIES, END, PRIORITY, START
from examples.tsp.search import beam_search, held_karp
from examples.unit_commitment.fleet import HOURS, commitment_rules, read_fleet, schedule_from


@pytest.mark.parametrize("deadline", [2, 4, 8])
def test_held_karp_is_optimal(deadline):
    paths = np.array([(0, *middle, 7) for middle in permutations(range(1, 7)) if middle.index(PRIORITY) + 1 < deadline])
    cities = uniform_maps(5, seed=deadline)[:, :8]
    for distances in torch.cdist(cities, cities).numpy():
        assert held_karp(distances, deadline) == pytest.approx(distances[paths[:, :-1], paths[:, 1:]].sum(1).min())


@pytest.mark.parametrize("width", [1, 500])
def test_beam_search_obeys_the_constraints_whatever_it_is_given(width):
    visits = torch.rand(6, CITIES, CITIES, generator=torch.Generator().manual_seed(0))
    visits[:, PRIORITY, :10] = 0
    for path in beam_search(uniform_maps(6, seed=0), visits, deadline=6, width=width).tolist():
        assert sorted(path) == list(range(CITIES))
        assert (path[0], path[-1]) == (START, END)
        assert PRIORITY in path[:6]


@pytest.mark.parametrize("initially_on", [0, 1])
def test_commitment_rules_are_the_minimum_up_and_down_times(initially_on):
    least_hours = {1: 4, 0: 3}
    state = dict(must_run=0, unit_on_t0=initially_on, time_up_t0=1, time_down_t0=1)
    fleet = read_fleet().head(1).assign(time_up_minimum=least_hours[1], time_down_minimum=least_hours[0], **state)
    on = (np.random.default_rng(0).random((500, 1, HOURS)) < 0.15).cumsum(-1) % 2

    def obeys(hours):
        finished_runs = [(value, len(list(run))) for value, run in groupby([initially_on, *hours])][:-1]
        return all(length >= least_hours[value] for value, length in finished_runs)

    schedules = torch.tensor(schedule_from(on, fleet), dtype=torch.float64).flatten(1)
    feasible = glinsat.Constraints(**commitment_rules(fleet)).violation(schedules) == 0
    assert feasible.tolist() == [obeys(hours) for hours in on[:, 0]]
    assert 0 < feasible.sum() < len(on)
