"""Probability distributions over a set, for `torch.distributions`."""

import collections
import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from glinsat._call import _normalize_scores
from glinsat._torch.density import Answer, compute_log_density, invert_layer, is_in_set, prepare_density, run_layer
from glinsat._torch.layer import GLinSAT

__all__ = ["PolytopeNormal"]

_CACHED_SAMPLE_COUNT = 8


class _Sample(NamedTuple):
    grad_fn: Any
    x: Tensor  # a copy, which the user's edits leave alone
    answer: Answer
    deviation: Tensor


class PolytopeNormal(Distribution):
    """The distribution of `layer(loc + scale * noise)`, where `noise` is standard normal.

    Its density is exact, and is by the surface measure of the set's affine hull. On a box it is the squashed Gaussian
    of soft actor-critic.

    Args:
        layer: Its regulariser must be `"binary"`, or `"shannon"` on a set where no inequality or upper bound can bind.
            The set may have neither auxiliary variables nor soft rows.
        loc: The scores' mean: `(..., n)`, or in the set's shape. An infinite one holds its variable at a bound.
        scale: Their standard deviation: positive, and a number or a tensor that broadcasts with `loc`.
        theta: Replaces the layer's.
        validate_args: False skips the check of `loc` and `scale`. A point outside the set never raises.
        **fields: Replace the layer's data, as in `GLinSAT.forward`.

    Raises:
        ValueError: If the layer's output has no density, or an argument does not fit.

    Example:
        >>> import glinsat, torch
        >>> layer = glinsat.GLinSAT(glinsat.sets.simplex(3), theta=1.0)
        >>> policy = glinsat.distributions.PolytopeNormal(layer, torch.zeros(3), 1.0)
        >>> policy.log_prob(torch.tensor([[0.2, 0.3, 0.5], [0.2, 0.3, 0.6]])).round(decimals=3)
        tensor([0.8770,   -inf])
    """

    arg_constraints: ClassVar = {"loc": constraints.real, "scale": constraints.positive}
    has_rsample = True

    def __init__(
        self,
        layer: GLinSAT,
        loc: Tensor,
        scale: Any,
        *,
        theta: Any = None,
        validate_args: bool | None = None,
        **fields: Any,
    ) -> None:
        if not isinstance(layer, GLinSAT):
            raise TypeError(f"layer must be a glinsat.GLinSAT; got {type(layer).__name__}")
        if not (isinstance(loc, Tensor) and loc.is_floating_point()):
            raise TypeError(f"loc must be a floating-point tensor; got {getattr(loc, 'dtype', type(loc).__name__)}")
        scale = torch.as_tensor(scale, dtype=loc.dtype, device=loc.device)
        if scale.shape != loc.shape:
            try:
                loc, scale = torch.broadcast_tensors(loc, scale)
            except RuntimeError:
                raise ValueError(
                    f"scale has shape {tuple(scale.shape)}, which does not broadcast with loc's {tuple(loc.shape)}"
                ) from None
        if validate_args is not False:
            _check_parameters(loc.detach(), scale.detach())
        self.layer, self.loc, self.scale = layer, loc, scale
        self._call = call = prepare_density(layer, loc, theta, fields)
        self._scale = self._flatten(scale)
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=_CACHED_SAMPLE_COUNT)
        batch_rank = call.scores.dim() - 1
        super().__init__(loc.shape[:batch_rank], loc.shape[batch_rank:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        """The points that are within the layer's `tol` of the set."""
        return _Support(self)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "PolytopeNormal":
        """The same distribution, repeated over a larger batch."""
        expanded, shape = copy.copy(self), (*batch_shape, *self.event_shape)
        expanded.loc, expanded.scale = self.loc.expand(shape), self.scale.expand(shape)
        expanded._batch_shape, expanded._samples = torch.Size(batch_shape), self._samples.copy()
        return expanded

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Points of the set, through which gradients flow. It raises a `SolveError` where the layer would."""
        shape, loc = self._extended_shape(torch.Size(sample_shape)), self._call.scores
        deviation = self._scale * loc.new_empty(self._get_flat_shape(shape)).normal_()
        x, answer = run_layer(self._call, loc + deviation)
        x = (x if x.shape == shape else x.reshape(shape)).to(self.loc.device)
        self._samples.appendleft(_Sample(x.grad_fn, x.detach().clone(), answer, deviation))
        return x

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density at each point, or `-inf` outside the support. It has first derivatives, in reverse mode.

        Near a bound, a point's own digits say little about its density. So the distribution remembers the scores of
        its last 8 draws, and uses them for a `value` that equals one.
        """
        known, is_inside = None, None
        for sample in self._samples:
            if sample.grad_fn is not None and sample.grad_fn is getattr(value, "grad_fn", None):
                return self._evaluate(sample.answer, sample.deviation)
        x = self._flatten_points("value", value)
        for sample in self._samples:
            if known is None and sample.x.device == value.device and torch.equal(sample.x, value):
                known = sample.answer
        if known is None:
            is_inside = is_in_set(self._call, x)
        return self._evaluate(invert_layer(self._call, x, known), is_inside=is_inside)

    def log_prob_from_scores(self, scores: Tensor) -> Tensor:
        """`log_prob(layer(scores))`, accurate however near a bound that point is. It costs a forward pass."""
        scores = self._flatten_points("scores", scores).to(self._call.scores.dtype)
        scores = _normalize_scores(scores, self._call.form) if self.layer.options.normalize_scores else scores
        return self._evaluate(run_layer(self._call, scores)[1])

    def _evaluate(self, answer: Answer, deviation: Tensor | None = None, is_inside: Tensor | None = None) -> Tensor:
        deviation = answer.scores.double() - self._call.scores if deviation is None else deviation
        return compute_log_density(self._call, answer, deviation, self._scale, is_inside).to(self.loc.device)

    def _get_flat_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[: len(shape) - len(self.event_shape)], self._call.scores.shape[-1]

    def _flatten(self, scale: Tensor) -> Tensor:
        if (loc := self._call.scores) is not self.loc:
            scale = scale.reshape(loc.shape).to(loc.device).to(loc.dtype)
        return _normalize_scores(scale, self._call.form) if self.layer.options.normalize_scores else scale

    def _flatten_points(self, name: str, points: Tensor) -> Tensor:
        """Broadcast to the batch."""
        if not isinstance(points, Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(points).__name__}")
        expected = tuple(self.batch_shape + self.event_shape)
        try:
            shape = np.broadcast_shapes(points.shape, expected)
        except ValueError:
            shape = ()
        if not shape or points.shape[-len(self.event_shape) :] != self.event_shape:
            raise ValueError(f"{name} has shape {tuple(points.shape)}, but must broadcast with {expected}")
        return points.expand(shape).reshape(self._get_flat_shape(shape)).to(self._call.scores.device)


class _Support(constraints.Constraint):
    def __init__(self, distribution: PolytopeNormal) -> None:
        self._distribution, self.event_dim = distribution, len(distribution.event_shape)

    def check(self, value: Tensor) -> Tensor:
        points = self._distribution._flatten_points("value", value)
        return is_in_set(self._distribution._call, points).to(value.device)


def _check_parameters(loc: Tensor, scale: Tensor) -> None:
    if loc.numel() and not (scale.amin().item() > 0 and scale.amax().item() < math.inf):
        raise ValueError(f"scale must be positive and finite; got values from {scale.min():g} to {scale.max():g}")
    if loc.numel() and math.isnan(loc.amax().item()):
        raise ValueError("loc must not hold NaN")
