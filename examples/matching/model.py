"""A graph network that scores pairs of points, and four ways to turn the scores into a soft matching."""

from functools import partial

import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn import functional as F

import glinsat

from .pairs import MAX_POINTS, Batch

THETA, LOGISTIC_THETA = 26.0, 10.0  # each did best on validation pairs
SINKHORN_ITERATIONS = 50


def constraint_data(batch: Batch) -> dict:
    """What differs between samples: the number of matches, and an upper bound of 0 on the padding."""
    return dict(b_eq=batch.match_counts[:, None], upper=batch.allowed.flatten(1))


def violation(soft: torch.Tensor, batch: Batch) -> torch.Tensor:
    matchings = glinsat.sets.partial_matching(MAX_POINTS, MAX_POINTS, batch.match_counts)
    return (matchings & glinsat.Constraints(lower=0, upper=batch.allowed.flatten(1))).violation(soft.flatten(1))


class PartialMatching(nn.Module):
    """Under `"shannon"` a row or column that is not full costs nothing. `"binary"` pulls each towards half full."""

    def __init__(self, regularizer: str = "shannon"):
        super().__init__()
        matchings = glinsat.sets.partial_matching(MAX_POINTS, MAX_POINTS, pairs=1)
        # `tol` is relative, and the total can be 10.
        self.layer = glinsat.GLinSAT(matchings, theta=THETA, regularizer=regularizer, tol=1e-6)

    def forward(self, scores: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self.layer(scores.flatten(1), **constraint_data(batch)).view_as(scores)


class Sinkhorn(nn.Module):
    """An extra row and column absorb the outliers. Like the layer, it is told how many matches there are."""

    def forward(self, scores: torch.Tensor, batch: Batch) -> torch.Tensor:
        kernel = F.pad((THETA * scores).exp() * batch.allowed, (0, 1, 0, 1), value=1.0)
        kernel[:, -1, -1] = 0
        left, right = batch.present.float().unbind(1)
        row_sums = torch.column_stack([left, right.sum(1) - batch.match_counts])[:, :, None]
        column_sums = torch.column_stack([right, left.sum(1) - batch.match_counts])[:, None, :]
        column_scale = column_sums
        for _ in range(SINKHORN_ITERATIONS):
            row_scale = row_sums / (kernel * column_scale).sum(2, keepdim=True)
            column_scale = column_sums / (kernel * row_scale).sum(1, keepdim=True)
        return (row_scale * kernel * column_scale)[:, :-1, :-1].clamp(max=1)


class NoLayer(nn.Module):
    """A logistic function of each score alone."""

    def __init__(self):
        super().__init__()
        self.threshold = nn.Parameter(torch.tensor(0.5))

    def forward(self, scores: torch.Tensor, batch: Batch) -> torch.Tensor:
        return (LOGISTIC_THETA * (scores - self.threshold)).sigmoid() * batch.allowed


HEADS = {
    "glinsat": PartialMatching,
    "glinsat_binary": partial(PartialMatching, "binary"),
    "sinkhorn": Sinkhorn,
    "no_layer": NoLayer,
}


class Matcher(nn.Module):
    """Attention over the complete graph of both images' points; a pair's score is the cosine of its embeddings."""

    def __init__(self, feature_count: int, head: nn.Module, width: int = 64):
        super().__init__()
        self.embed_features = nn.Sequential(nn.Dropout(0.4), nn.Linear(feature_count, width))
        self.embed_position = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width))
        self.within, self.across = (
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = head

    def scores(self, batch: Batch) -> torch.Tensor:
        nodes = self.embed_features(batch.features) + self.embed_position(4 * batch.points - 2)
        nodes = self.within(nodes.flatten(0, 1), src_key_padding_mask=~batch.present.flatten(0, 1)).view_as(nodes)
        nodes = self.across(nodes.flatten(1, 2), src_key_padding_mask=~batch.present.flatten(1, 2)).view_as(nodes)
        left, right = F.normalize(nodes, dim=-1).unbind(1)
        return left @ right.mT

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.head(self.scores(batch), batch)


def matching_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return F.binary_cross_entropy(model(batch), batch.truth, reduction="sum") / batch.match_counts.sum()


def best_matches(soft: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Hungarian matching, then the best pairs, as many as there are true ones."""
    hard = torch.zeros(soft.shape)
    for matches, weights, count in zip(hard, soft.where(batch.allowed, -1).cpu(), batch.match_counts.tolist()):
        rows, columns = map(torch.tensor, linear_sum_assignment(weights.numpy(), maximize=True))
        best = weights[rows, columns].topk(int(count)).indices
        matches[rows[best], columns[best]] = 1
    return hard.to(soft)


def f1_score(hard: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return 2 * (hard * truth).sum((1, 2)) / (hard + truth).sum((1, 2))
