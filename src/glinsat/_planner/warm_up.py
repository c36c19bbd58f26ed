"""Compiles ahead of time the kernels that calls with given options could need."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from glinsat._codegen.cpu.driver import Lanes
from glinsat._options import Options
from glinsat._planner.gradients import list_answer_stages
from glinsat._planner.matrix_scaling import MatrixScaling, may_scale
from glinsat._planner.solver import Solver
from glinsat._runtime.cpu import active_set, matrix_scaling, program
from glinsat._runtime.cpu import engine as cpu
from glinsat._solver import stages
from glinsat._solver.constants import DOUBLE, LONG_ROW, SINGLE, Precision
from glinsat._solver.regularizers import REGULARIZERS, SHANNON
from glinsat._solver.stages import Backend, SolvePolicy, Stage
from glinsat._solver.tasks import Settings
from glinsat._symbolic.blocks import ColumnKinds, Pattern, find_block_groups

_ADDED_COLUMNS = 3  # the most that the standard form gives one row: an excess and two kinds of slack
_ONE_ENTRY = Pattern(np.zeros((2, 1), np.int64), np.zeros((2, 0), np.int64), (1, 1), ColumnKinds(1, 1, 1))
_BOTH = False, True


def compile_cpu_kernels(options: Options, variable_count: int | None) -> None:
    """`variable_count` is None for a set of any size.

    A call may bring its own matrices, prices or metric, and with them another pattern. So this covers every kind of
    block group, and not only those of one set.
    """
    engine = cpu.Engine(find_block_groups(_ONE_ENTRY), 1)  # building any engine compiles the analysis
    program.load_driver()
    is_first_order, is_own = options.method == "apdagd", options.engine in ("auto", "numba")
    long_rows = _BOTH[: 1 + (variable_count is None or variable_count + _ADDED_COLUMNS > LONG_ROW)]
    features = itertools.product(_BOTH[: 1 + (not is_first_order)], _BOTH, long_rows)
    backends = [
        Backend("numba-cholesky", linear, uneliminated, uneliminated, is_long)
        for linear, uneliminated, is_long in features
    ]
    for precision, has_metric in itertools.product((SINGLE, DOUBLE), _BOTH[: 1 + (options.regularizer == "euclidean")]):
        for stage in _list_stages(backends, options, precision, has_metric):
            if stage.is_on_host or (is_own and options.linear_solver != "cg"):
                engine.compile(stage)
    for has_long_rows in long_rows if is_first_order and is_own else ():
        backend = Backend("numba-apdagd", has_long_rows=has_long_rows)
        for stage in (
            *stages.list_first_order_stages(backend, 0.0),
            stages.get_inactive_rows_stage(backend, Settings()),
        ):
            engine.compile(stage)
    if options.regularizer == "euclidean" and options.method != "interior-point":
        active_set.load_active_set_kernel()
    for precision, has_column_sums in itertools.product((SINGLE, DOUBLE), _BOTH) if may_scale(options) else ():
        scaling = MatrixScaling(matrix_scaling.Engine(1, 1, has_column_sums, True), precision)
        for settings in (Settings(), None):
            scaling.engine.load_kernel(scaling.get_stage(settings).task, Lanes.ALL)


def compile_cuda_kernels(solver: Solver) -> None:
    """For the solver's own pattern and dtype: every stage, forward and backward, eager or in a CUDA graph."""
    for precision in (solver.precision, DOUBLE):
        for stage in _list_stages(solver.backends, solver.options, precision, solver.has_metric):
            if not stage.is_on_host:
                solver.engines[stage.backend].own.compile(stage)


def _list_stages(
    backends: Sequence[Backend], options: Options, precision: Precision, has_metric: bool
) -> Iterator[Stage]:
    regularizer, is_first_order = REGULARIZERS[options.regularizer], options.method == "apdagd"
    # APDAGD takes only its initial duals from the other methods, and those in float64.
    policy = SolvePolicy(False, regularizer, Settings(), DOUBLE if is_first_order else precision, False, has_metric)
    policy = policy._replace(has_inactive_rows=regularizer.has_unit_box, has_fallback=True)
    policies = [policy, policy._replace(has_host_stages=False)]
    for has_caps in _BOTH[: 1 + (regularizer is SHANNON)] if options.method != "interior-point" else ():
        policies.append(policy._replace(prefers_newton=True, has_caps=has_caps))
    for policy in policies:
        yield from stages.list_solve_stages(backends, policy, has_several_blocks=False)
    for kind in stages.DerivativeKind:
        yield from stages.list_derivative_stages(backends, kind, regularizer, precision, has_metric)
    for is_floor in _BOTH:
        yield from list_answer_stages(backends, is_floor, regularizer, precision, has_metric)
