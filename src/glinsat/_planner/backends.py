"""Chooses where a call runs, and a backend for each block group; or refuses the call."""

from glinsat._context import NUMPY, Context, get_device_context
from glinsat._extras import import_extra
from glinsat._options import Options
from glinsat._planner.active_set import estimate_max_time
from glinsat._planner.structures import Structure
from glinsat._status import SizeLimitError
from glinsat._symbolic.blocks import BlockGroup
from glinsat._symbolic.gpu_plan import fits_plan
from glinsat._symbolic.symbolic import get_max_operations

MAX_DENSE_ROWS = 8192
MAX_DENSE_ELEMENTS = 1 << 27
MAX_DECIDING_BATCH = _LANES = 16  # batches beyond it take the same backends
_BLAS_SCALING = 0.75  # the power of the thread count by which the torch engine is taken to speed up
_BLAS_ENTRIES = 50_000  # from here on, a dense matrix's products are faster in BLAS
# Rough costs of an iteration, in nanoseconds. Copies are left out: they cost about what the device's own passes do.
_LAUNCHES = 2e6  # of the torch engine's kernels, for each block group
_DEVICE_OPERATION = 3e-4  # a dense multiply-add
_HOST_OPERATION = 0.5  # a sparse one, in all lanes of a thread
_ITERATIONS = 15  # of a typical interior-point solve


def choose_context(structure: Structure, options: Options, context: Context, batch: int) -> Context:
    """A device's call may go to the CPU kernels, and NumPy's may need torch."""
    if context is NUMPY and (reason := find_need_for_torch(structure, options)):
        import_extra("torch", reason, "torch")
        return get_device_context("cpu")
    is_moved = context.device_type != "cpu" and _suits_host(structure, options, context, batch)
    return get_device_context("cpu") if is_moved else context


def find_need_for_torch(structure: Structure, options: Options) -> str | None:
    """What the CPU kernels cannot serve."""
    if options.engine in ("torch", "cuda"):
        return f'engine="{options.engine}"'
    if options.linear_solver == "cg" or options.method == "apdagd":
        return 'method="apdagd"' if options.method == "apdagd" else 'linear_solver="cg"'
    if options.engine == "auto" and not all(block_group.factor for block_group in structure.block_groups):
        return "A set whose sparse factor is too large"
    return None


def is_matrix_free(options: Options, context: Context) -> bool:
    """Whether the call needs no analysis. APDAGD never densifies unasked."""
    is_sparse_only = options.method == "apdagd" and options.linear_solver == "auto"
    is_torch_only = options.engine == "torch" or context.device_type != "cpu"
    return options.linear_solver == "cg" or (is_sparse_only and is_torch_only)


def choose_backend(block_group: BlockGroup, options: Options, context: Context, batch: int) -> str:
    """A name from `BACKENDS`."""
    is_listed, fits_dense = block_group.factor is not None, _fits_dense(block_group)
    if options.method == "apdagd" and options.linear_solver == "auto":
        return "numba-cholesky" if is_listed else "torch-cg"
    if options.engine == "cuda" and not fits_plan(block_group):
        raise _too_large_for_cuda(block_group)
    if options.engine == "numba" and not is_listed:
        raise _too_large('engine="numba"', block_group, 'engine="auto"')
    if options.engine in ("numba", "cuda"):
        return f"{options.engine}-cholesky"
    prefers_blas = context is not NUMPY and fits_dense and _blas_wins(block_group, batch, context.get_thread_count())
    if options.engine == "auto" and context.device_type == "cpu" and is_listed and not prefers_blas:
        return "numba-cholesky"
    must_factor = options.linear_solver == "cholesky" or block_group.coupled.size
    if must_factor and not fits_dense:
        raise _too_large("A factor", block_group, 'a diagonal metric, with linear_solver="auto" or "cg"')
    return "torch-cholesky" if fits_dense and (must_factor or _beats_cg(block_group)) else "torch-cg"


def choose_first_order_backend(block_group: BlockGroup, options: Options, context: Context) -> str:
    suits_blas = len(block_group.entry_row) > _BLAS_ENTRIES and block_group.is_dense
    suits_numba = context.device_type == "cpu" and options.backward == "implicit" and not suits_blas
    return "numba-apdagd" if options.engine == "numba" or (options.engine == "auto" and suits_numba) else "torch-apdagd"


def _suits_host(structure: Structure, options: Options, context: Context, batch: int) -> bool:
    if options.engine != "auto" or options.method == "active-set" or is_matrix_free(options, context):
        return options.engine == "numba" or options.method == "active-set"
    key = options, batch, context.get_thread_count()
    if (known := structure.prepared.get("suits host")) is None or known[0] != key:
        known = structure.prepared["suits host"] = key, _is_host_faster(structure, *key)
    return known[1]


def _is_host_faster(structure: Structure, options: Options, batch: int, thread_count: int) -> bool:
    work, groups, device = 0.0, 0, 0.0
    for block_group in structure.block_groups:
        if block_group.factor is None:
            return False
        problems = batch * block_group.block_count
        groups += (own := -(-problems // _LANES))
        work += own * _HOST_OPERATION * block_group.iteration_operations
        device += _LAUNCHES + problems * _DEVICE_OPERATION * _count_torch_operations(block_group)
    active = estimate_max_time(structure.pattern, options, batch) / _ITERATIONS / min(thread_count, max(batch, 1))
    return active < device or work <= device * min(thread_count, groups)


def _count_torch_operations(block_group: BlockGroup) -> float:
    """The multiply-adds of the torch engine in one iteration, by a dense factor or conjugate gradients."""
    return min(_dense_operations(block_group), max(2e9, 2e4 * len(block_group.entry_row)))


def _dense_shape(block_group: BlockGroup) -> tuple[int, int]:
    """The order of the largest dense factor, and the cells of the dense matrix."""
    row_count, uneliminated = block_group.shape[0], len(block_group.uneliminated)
    return max(uneliminated, row_count * (not block_group.has_diagonal_gram)), row_count * block_group.kinds.scored


def _dense_operations(block_group: BlockGroup) -> float:
    order, elements = _dense_shape(block_group)
    return order * (elements + order * order / 3)


def _fits_dense(block_group: BlockGroup) -> bool:
    order, elements = _dense_shape(block_group)
    return order <= MAX_DENSE_ROWS and elements <= MAX_DENSE_ELEMENTS


def _beats_cg(block_group: BlockGroup) -> bool:
    return _dense_operations(block_group) <= _count_torch_operations(block_group)


def _blas_wins(block_group: BlockGroup, batch: int, threads: int) -> bool:
    """Compares estimates of an iteration's time, in nanoseconds.

    On one thread the compiled factor is the faster. But only BLAS can spread a few large problems over many threads.
    """
    problems, entries = batch * block_group.block_count, len(block_group.entry_row)
    blas = (
        1e6
        + problems * (_dense_operations(block_group) / 50 + 6 * _dense_shape(block_group)[1]) / threads**_BLAS_SCALING
    )
    one_lane, all_lanes = block_group.operations / 100 + 3.5 * entries, block_group.operations / 7 + 7 * entries
    return problems < _LANES and blas < (-(-problems // threads) * one_lane if problems <= _LANES // 4 else all_lanes)


def _too_large(choice: str, block_group: BlockGroup, suggestion: str) -> SizeLimitError:
    (row_count, column_count), operations = block_group.shape, block_group.operations
    size, limit = 8e-9 * row_count * (row_count + column_count), get_max_operations(block_group.coupled.size)
    return SizeLimitError(
        f"{choice} cannot serve these constraints. One connected block has {row_count} rows and {column_count} "
        f"columns: its sparse factor takes at least {operations:.1e} operations (the limit is {limit:.1e}), "
        f"and a dense one {size:.1f} GB for each sample (the limit is {MAX_DENSE_ROWS} rows and "
        f"{MAX_DENSE_ELEMENTS} elements). Use {suggestion}, which can work matrix-free"
    )


def _too_large_for_cuda(block_group: BlockGroup) -> SizeLimitError:
    return SizeLimitError(
        f'engine="cuda" cannot serve these constraints. One connected block has {len(block_group.entry_row)} entries, '
        f"and its factor takes at least {block_group.operations:.1e} operations, which is too much for one thread "
        'block. Use engine="auto"'
    )
