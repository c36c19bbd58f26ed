"""A Transformer that scores each (city, step), followed by the layer. X[i, k] = 1 visits city i at step k."""

import torch
from torch import nn

import glinsat

CITIES = 20
START, PRIORITY, END = 0, 1, CITIES - 1


def tour_constraints(deadline: int | None) -> glinsat.Constraints:
    """Paths from START to END; with a deadline, PRIORITY is among that many first stops."""
    pins = torch.zeros(3 if deadline else 2, CITIES, CITIES)
    pins[0, START, 0] = pins[1, END, -1] = 1
    if deadline:
        pins[2, PRIORITY, :deadline] = 1
    pinned = glinsat.Constraints(A_eq=pins.flatten(1), b_eq=1, lower=0, upper=1)
    return glinsat.sets.assignment(CITIES, CITIES) & pinned


def expected_length(cities: torch.Tensor, visits: torch.Tensor) -> torch.Tensor:
    """The unsupervised loss; for a permutation matrix it is the path's length."""
    return (torch.cdist(cities, cities) * (visits[..., :-1] @ visits[..., 1:].mT)).sum((-2, -1))


class TourNetwork(nn.Module):
    def __init__(self, deadline: int | None, width: int, depth: int):
        super().__init__()
        self.special = [START, END, PRIORITY] if deadline else [START, END]
        self.embed = nn.Linear(4 + 2 * len(self.special), width)
        self.roles = nn.Parameter(torch.randn(len(self.special), width))
        block = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(block, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, CITIES), nn.Tanh())
        self.layer = glinsat.GLinSAT(tour_constraints(deadline), theta=10.0)

    def scores(self, cities: torch.Tensor) -> torch.Tensor:
        points = standard_pose(cities, facing=self.special[-1])
        directions = points / (points.norm(dim=-1, keepdim=True) + 0.15)
        landmarks = points[:, self.special].flatten(1)[:, None].expand(-1, CITIES, -1)
        tokens = self.embed(torch.cat([points, directions, landmarks], dim=-1))
        tokens[:, self.special] += self.roles
        return self.head(self.encoder(tokens)).flatten(1)

    def forward(self, cities: torch.Tensor, theta: float | None = None) -> torch.Tensor:
        return self.layer(self.scores(cities), theta=theta).unflatten(1, (CITIES, CITIES))


def standard_pose(cities: torch.Tensor, facing: int) -> torch.Tensor:
    """Centre, turn and mirror the map, which changes no length, so the network need not learn those symmetries."""
    points = torch.complex(*cities.unbind(-1))
    heading = points[:, [facing]] - points[:, [START]]
    points = (points - points.mean(1, keepdim=True)) * heading.sgn().conj()
    points = torch.where(points[:, [START]].imag < 0, points.conj(), points)
    return 3 * torch.view_as_real(points)  # about unit variance
