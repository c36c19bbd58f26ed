"""A kernel's arguments: records of 64-bit slots, which it reads by their field names."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from glinsat._codegen.descriptors import ArrayDescriptor
from glinsat._codegen.tracer import DOUBLE, INDEX, INTEGER, Array, Code, Traced
from glinsat._solver.tasks import Settings
from glinsat._symbolic.cpu_plan import Plan

GROUP_BYTES, PROBLEM_BYTES = 24, 16  # in the lists of a `Job`


class Job(NamedTuple):
    """The header of a call. Its array descriptors follow, and then its settings as float64 numbers."""

    next_group: int  # threads increment these two
    next_thread: int
    is_cancelled: int
    unsolved_count: int  # groups with a problem that is not solved; after a call with no scratch, the bytes needed
    groups: Any  # the address of each group's plan, first problem and size
    group_count: int
    problems: Any  # the address of each problem's sample, and block within its block group
    column_count: int
    backend_index: int
    is_first: int
    scratch: int
    scratch_size: int  # for each thread
    log: int  # 0, or the address of a C function of a line's names and values, for the first problem


_FIRST_LIST = Plan._fields.index("rows")


def read_record(code: Code, record: Any, address: Traced) -> Any:
    slots = code.array(address, INTEGER)
    fields = [slots[index] for index in range(len(record._fields))]
    if record is Plan:
        fields[_FIRST_LIST:] = [code.array(field, INDEX, read_only=True) for field in fields[_FIRST_LIST:]]
    return record(*fields)


def increment_field(code: Code, name: str) -> Traced:
    """Atomically, for a field of the kernel's job. Returns its earlier value."""
    return Traced(code, code.builder.atomic_rmw("add", _get_field_pointer(code, name), INTEGER(1), "monotonic"))


def is_not_cancelled(code: Code) -> Traced:
    return Traced(code, code.builder.load_atomic(_get_field_pointer(code, "is_cancelled"), "monotonic", 8)) == 0


def claim_groups(code: Code, job: Job) -> Iterator[tuple[Traced, Array, Traced]]:
    """Until none is left: each one's plan, its problems as pairs of a sample and a block, and its size."""
    index = code.variable(increment_field(code, "next_group"))
    for _ in code.repeat_while(lambda: (index[0] < job.group_count) & is_not_cancelled(code)):
        group = code.array(job.groups + GROUP_BYTES * index[0], INTEGER)
        yield group[0], code.array(job.problems + PROBLEM_BYTES * group[1], INTEGER), group[2]
        index[0] = increment_field(code, "next_group")


def locate_descriptor(code: Code, array_names: Sequence[str], name: str) -> Traced:
    return code.parameters[0] + 8 * (len(Job._fields) + len(ArrayDescriptor._fields) * array_names.index(name))


def read_setting(code: Code, array_names: Sequence[str], name: str) -> Traced:
    settings = locate_descriptor(code, array_names, array_names[-1]) + 8 * len(ArrayDescriptor._fields)
    return code.array(settings, DOUBLE, read_only=True)[Settings._fields.index(name)]


def _get_field_pointer(code: Code, name: str) -> Any:
    return code.array(code.parameters[0], INTEGER).get_pointer(Job._fields.index(name))
