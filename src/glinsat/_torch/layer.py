"""The layer as a module. It calls the function with the state that `LayerState` keeps."""

from typing import Any

import torch
from torch import Tensor

from glinsat._arrays import is_tracing
from glinsat._call import Call, check_constraints, prepare_call, run_call
from glinsat._options import parse_options
from glinsat._planner.warm_up import compile_cpu_kernels
from glinsat._problem.constraints import Constraints
from glinsat._problem.metric import choose_metric, parse_metric
from glinsat._problem.sources import can_change, capture_source, check_not_meta, copy_data, evaluate
from glinsat._problem.validation import ShapeError, check_bounds_suit, get_batch_shape
from glinsat._solution import Solution
from glinsat._solver.regularizers import REGULARIZERS
from glinsat._torch.layer_state import LayerState
from glinsat._torch.tracing import is_live
from glinsat._torch.warm_up import choose_cuda_device, warm_up_cuda


class GLinSAT(LayerState):
    """Turns scores `(..., n)` into a point `(..., n)` that satisfies the constraints. For each sample it solves

        maximise  scores . x - f(x) / theta    over the x in the set

    less the price of any soft row that `x` misses. The regulariser `f` is a sum over the variables of

    - `"binary"`: `p log p + (1 - p) log(1 - p)`, with `p = (x - lower) / (upper - lower)`. The slack of each
      inequality has such a term too.
    - `"shannon"`: `t (log t - 1)`, with `t = x - lower`.
    - `"euclidean"`: `x^2 / 2`.

    An `nn.Parameter` among the constraints' fields, or as `theta`, `weights` or `metric`, is a parameter of the layer.
    Any other `theta` is a buffer, which a cast of the model does not round. The set's constant data is no buffer, so it
    is not rounded either, and DistributedDataParallel does not copy it between ranks. The `state_dict` holds `theta`
    and the parameters. `theta` and `constraints` can be assigned later.

    Args:
        constraints: The set.
        theta: The inverse temperature: a positive scalar, or a tensor of the batch's shape. By default 10 under
            `"binary"`, and 1 under the other regularisers.
        regularizer: `"binary"` (the paper's), `"shannon"` (softmax, Sinkhorn) or `"euclidean"` (a projection).
        weights: Not negative, `(..., n)`. They make the Euclidean regulariser `sum(weights * x^2) / 2`.
        metric: Positive semidefinite, `(..., n, n)`, dense or sparse. It makes that regulariser `x'Mx / 2`.
        method: `"auto"`, `"interior-point"`, `"active-set"` (for `"euclidean"`) or `"apdagd"` (the paper's solver).
            `"auto"` tries Newton's method or the active-set method where one suits, and then the interior-point method.
        linear_solver: `"auto"`, `"cholesky"` or `"cg"` (conjugate gradients, with a factor only as a last resort).
        engine: `"auto"`, `"numba"`, `"cuda"` or `"torch"`. A forced engine that cannot serve a call raises.
        backward: `"implicit"`, or `"unrolled"` with `method="apdagd"`.
        tol: By default 1e-5 in float32 and 1e-9 in float64, relative to each row's terms. Under `"apdagd"` it bounds
            the residual's 2-norm, and is 1e-3.
        max_iter: Over all stages. By default 500, and 100,000 under `"apdagd"`.
        normalize_scores: Divides each score by its variable's width, so that a wide box is no sharper.

    Raises:
        ValueError: If an option's value is unknown, or does not suit another option or the set's bounds.
        TypeError: If an argument has the wrong type.

    Example:
        >>> import glinsat, torch
        >>> layer = glinsat.GLinSAT(glinsat.sets.assignment(3), theta=5.0)
        >>> layer(torch.randn(8, 3, 3)).sum(-1).allclose(torch.ones(8, 3), atol=1e-4)
        True
    """

    def __init__(
        self,
        constraints: Constraints,
        theta: float | Tensor | None = None,
        *,
        regularizer: str = "binary",
        weights: Any = None,
        metric: Any = None,
        method: str = "auto",
        linear_solver: str = "auto",
        engine: str = "auto",
        backward: str = "implicit",
        tol: float | None = None,
        max_iter: int | None = None,
        normalize_scores: bool = False,
    ) -> None:
        super().__init__()
        check_constraints(constraints)
        choices = dict(regularizer=regularizer, method=method, linear_solver=linear_solver, engine=engine)
        settings = dict(backward=backward, tol=tol, max_iter=max_iter, normalize_scores=normalize_scores)
        self.options = parse_options({**choices, **settings})
        self.theta = REGULARIZERS[regularizer].default_theta if theta is None else theta
        if chosen := choose_metric(weights, metric, regularizer):
            with torch.inference_mode(False):
                source = capture_source(*chosen)
                self._metric_sources[chosen[0]] = source if can_change(source) else copy_data(source)
        self.constraints = constraints

    @property
    def constraints(self) -> Constraints:
        """The set, with the present values of the layer's parameters. Assign it to replace the set.

        Example:
            >>> import glinsat, torch
            >>> layer = glinsat.GLinSAT(glinsat.sets.simplex(4))
            >>> layer.constraints = glinsat.sets.top_k(4, 2)
            >>> layer(torch.zeros(4)).round(decimals=3)
            tensor([0.5000, 0.5000, 0.5000, 0.5000])
        """
        swaps = self._list_swaps()
        return self._constraints._apply_swaps(swaps) if any(old is not new for old, new in swaps) else self._constraints

    @constraints.setter
    def constraints(self, constraints: Constraints) -> None:
        check_constraints(constraints)
        check_bounds_suit(constraints._infinite, self.options.regularizer)
        self._constraints = constraints
        self._register_parameters()
        self._place_constants(torch.device("cpu"))

    def forward(
        self, scores: Any, *, theta: Any = None, warm_start: Solution | None = None, batch: Any = None, **fields: Any
    ) -> Any:
        """The point for each sample.

        Args:
            scores: `(..., n)`, or in the set's shape. A tensor or a NumPy array.
            theta: Replaces the layer's for this call.
            warm_start: An earlier `Solution` of the same size, to start from.
            batch: For each variable, the index of its graph, as in PyTorch Geometric. A tensor `theta`, the status and
                the rest of the report then have one entry for each graph.
            **fields: Replace fields of the set, `weights` or `metric` for this call. For a set from CVXPY,
                `parameters` maps each Parameter, or its name, to a value.

        Returns:
            The point, in the shape and type of `scores`.

        Raises:
            SolveError: If any sample is not solved.

        Example:
            >>> import glinsat, torch
            >>> layer = glinsat.GLinSAT(glinsat.sets.top_k(4, 1))
            >>> layer(torch.zeros(2, 4), b_eq=[[1], [3]])[:, 0].round(decimals=3)
            tensor([0.2500, 0.7500])
        """
        return self._run(scores, theta, warm_start, batch, fields, True)

    def solve(
        self, scores: Any, *, theta: Any = None, warm_start: Solution | None = None, batch: Any = None, **fields: Any
    ) -> Solution:
        """Like `forward`, but returns the duals too, and reports failed samples instead of raising.

        Args:
            scores: `(..., n)`, or in the set's shape. A tensor or a NumPy array.
            theta: Replaces the layer's for this call.
            warm_start: An earlier `Solution` of the same size, to start from.
            batch: As in `forward`.
            **fields: As in `forward`.

        Returns:
            The point, the duals, and each sample's status.

        Raises:
            ValueError: If an argument is malformed.

        Example:
            >>> import glinsat, torch
            >>> glinsat.GLinSAT(glinsat.sets.top_k(4, [2, 5])).solve(torch.zeros(2, 4)).ok
            tensor([ True, False])
        """
        return self._run(scores, theta, warm_start, batch, fields, False)

    def warm_up(self) -> None:
        """Compiles, or loads from the cache, every kernel that a call of this layer could need.

        No later call then pauses to compile: at any batch size or precision, with any data, forward or backward, and
        whether or not a sample fails. With an empty cache this takes half a minute or more.

        With `engine="cuda"`, move the layer to its device first. That covers calls that keep the set's pattern, and
        lets a CUDA graph capture `solve`.

        Example:
            >>> import glinsat
            >>> glinsat.GLinSAT(glinsat.sets.assignment(3)).warm_up()
        """
        count = self._constraints.n
        compile_cpu_kernels(self.options, None if count is None else count + self._constraints._auxiliary)
        theta = self.theta
        if count is not None and (device := choose_cuda_device(self.options, theta.device)):
            metrics = [
                parse_metric(name, evaluate(source), self._constraints._shape)
                for name, source in self._metric_sources.items()
            ]
            batches = [get_batch_shape(field) for field in self._constraints._batched.values()]
            batch = torch.broadcast_shapes(theta.shape, *batches, *(metric.diagonal.shape[:-1] for metric in metrics))
            warm_up_cuda(lambda scores: self._prepare(scores, None, None, {}), (*batch, count), device)

    def extra_repr(self) -> str:
        defaults = self.options._field_defaults
        changed = [f"{name}={value!r}" for name, value in self.options._asdict().items() if value != defaults[name]]
        theta = self._get_theta()
        theta = theta.detach() if isinstance(theta, Tensor) else theta
        metric = [f"{name}=..." for name in self._metric_sources]
        return ", ".join([repr(self._constraints), f"theta={theta}", *changed, *metric])

    def _run(
        self, scores: Any, theta: Any, warm_start: Any, batch: Any, fields: dict[str, Any], is_strict: bool
    ) -> Any:
        settings = shared_theta = None
        if (
            theta is None
            and warm_start is None
            and batch is None
            and not fields
            and (buffer := self._get_constant_theta()) is not None
        ):
            # An edit through `.data` leaves no trace, so the CPU compares the value, and a GPU reads the buffer itself.
            if buffer.is_cpu:
                settings = buffer.tolist()
            elif getattr(scores, "device", None) == buffer.device:
                settings, shared_theta = buffer.data_ptr(), buffer
        return run_call(
            scores,
            lambda: self._prepare(scores, theta, warm_start, fields, batch),
            is_strict,
            self._calls,
            settings,
            shared_theta,
        )

    def _get_constant_theta(self) -> Any:
        """The buffer, if nothing else in the layer can change between calls, so that they can be memoised."""
        if torch.compiler.is_compiling():
            return None
        buffer = self._buffers.get("theta")
        if buffer is self._checked_theta and not buffer.requires_grad:
            return buffer
        if self._constraints._live or (self._metric_sources and not self._metric) or self._theta is not None:
            return None
        if type(buffer) is not Tensor or buffer.dim() or is_live(buffer) or is_tracing():
            return None
        # The backward pass keeps the part of a metric off its diagonal, divided by theta.
        is_shareable = buffer.is_cuda and buffer.dtype == torch.float64 and not (self._metric and self._metric.below)
        if not (buffer.is_cpu or (is_shareable and not buffer.is_inference())):
            return None
        self._checked_theta = buffer
        return buffer

    def _prepare(
        self, scores: Any, theta: Any, warm_start: Solution | None, fields: dict[str, Any], batch: Any = None
    ) -> Call:
        swaps, metric, constraints = self._list_swaps(), self._metric, self._constraints
        if chosen := choose_metric(fields.pop("weights", None), fields.pop("metric", None), self.options.regularizer):
            metric = parse_metric(*chosen, constraints._shape)
        elif metric is None:
            for name, source in self._metric_sources.items():
                if not getattr(scores, "is_meta", False):
                    check_not_meta(name, source, swaps)
                chosen = name, evaluate(source, swaps)
                metric = parse_metric(*chosen, constraints._shape)
        theta = self._get_theta() if theta is None else theta
        try:
            return prepare_call(scores, constraints, theta, warm_start, self.options, fields, metric, swaps, batch)
        except ShapeError as error:
            metrics = dict([chosen]) if chosen else self._metric_sources
            raise constraints._restate_error(error, metrics | fields | {"scores": scores}) from None
