"""Ways to find a path: beam search on the layer's output, nearest neighbour, and the exact optimum."""

import numba
import numpy as np
import torch

from .model import CITIES, END, PRIORITY, START


def legal_moves(visited: torch.Tensor, step: int, deadline: int | None) -> torch.Tensor:
    """Which cities may come at `step`, given a mask (..., city) of those already visited."""
    city = torch.arange(CITIES, device=visited.device)
    legal = ~visited & ((city == START) == (step == 0)) & ((city == END) == (step == CITIES - 1))
    if deadline and step == deadline - 1:
        legal &= visited[..., [PRIORITY]] | (city == PRIORITY)
    return legal


def beam_search(cities: torch.Tensor, visits: torch.Tensor, deadline: int | None, width: int) -> torch.Tensor:
    """Keep the `width` likeliest legal paths at each step; return the shortest of the last ones, as (batch, step)."""
    log_visits = visits.clamp(min=1e-30).log()
    distances = torch.cdist(cities, cities)
    sample = torch.arange(len(cities), device=cities.device)[:, None]
    likelihood = length = cities.new_zeros(len(cities), 1)
    visited = cities.new_zeros(len(cities), 1, CITIES, dtype=torch.bool)
    last = torch.full_like(sample, START)
    history = []
    for step in range(CITIES):
        candidates = likelihood[..., None] + log_visits[:, None, :, step]
        candidates = candidates.where(legal_moves(visited, step, deadline), -torch.inf).flatten(1)
        likelihood, chosen = candidates.topk(min(width, candidates.shape[1]), sorted=False)
        parent, city = chosen // CITIES, chosen % CITIES
        length = length.gather(1, parent) + distances[sample, last.gather(1, parent), city]
        visited = visited[sample, parent].scatter_(2, city[..., None], True)
        last = city
        history.append((parent, city))

    best = length.where(likelihood.isfinite(), torch.inf).argmin(1, keepdim=True)
    backwards = []
    for parent, city in reversed(history):
        backwards.append(city.gather(1, best))
        best = parent.gather(1, best)
    return torch.cat(backwards[::-1], dim=1)


def nearest_neighbour(cities: torch.Tensor, deadline: int | None) -> torch.Tensor:
    distances = torch.cdist(cities, cities)
    sample = torch.arange(len(cities), device=cities.device)
    visited = torch.zeros_like(distances[:, 0], dtype=torch.bool)
    path = [torch.full_like(sample, START)]
    for step in range(1, CITIES):
        visited[sample, path[-1]] = True
        path.append(distances[sample, path[-1]].where(legal_moves(visited, step, deadline), torch.inf).argmin(1))
    return torch.stack(path, dim=1)


def optimal_lengths(cities: torch.Tensor, deadline: int | None) -> torch.Tensor:
    distances = torch.cdist(cities, cities).cpu().numpy()
    return cities.new_tensor([held_karp(matrix, deadline or len(matrix)) for matrix in distances])


@numba.njit
def held_karp(distances: np.ndarray, deadline: int) -> float:
    """Dynamic programming over the sets of cities between the first and the last."""
    inner = len(distances) - 2
    shortest = np.full((1 << inner, inner), np.inf, np.float32)  # [visited set, its last city]
    for visited in range(1, 1 << inner):
        members = [city for city in range(inner) if visited >> city & 1]
        for city in members:
            if city + 1 == PRIORITY and len(members) >= deadline:
                continue
            best = distances[START, city + 1] if len(members) == 1 else np.inf
            for previous in members:
                best = min(best, shortest[visited ^ (1 << city), previous] + distances[previous + 1, city + 1])
            shortest[visited, city] = best
    return (shortest[-1] + distances[1:-1, -1]).min()
