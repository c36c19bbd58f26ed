"""Blocks are analysed together, and each must get the factor and the plan that it gets alone."""

import numpy as np
import pytest
import scipy.sparse as sp

from glinsat._symbolic import cpu_plan, symbolic
from glinsat._symbolic.blocks import ColumnKinds, Pattern, find_block_groups
from glinsat._symbolic.cpu_plan import IndexLists, build_plans


def draw_pattern(seed):
    """Interleaved blocks. Some are repeated, dense or empty, and some have a long column or coupled columns."""
    rng, blocks = np.random.default_rng(seed), []
    for max_size in (3, 3, 30, 30, 30, 90, 90):
        block = rng.random(rng.integers(1, max_size, 2)) < rng.choice([0.04, 0.1, 0.3, 1])
        block[:, 0] |= rng.random() < 0.4
        blocks += [sp.coo_array(block)] * rng.integers(1, 3)
    matrix = sp.block_diag(blocks, "csr")
    matrix = matrix[rng.permutation(matrix.shape[0])].tocoo() if seed % 2 else matrix.tocoo()
    column_count = matrix.shape[1]
    coupled = 1 + rng.choice(column_count - 1, 8, replace=False)
    kinds = ColumnKinds(column_count - 5, column_count, column_count - 2)
    return Pattern(np.array(matrix.coords, np.int64), np.array([coupled, coupled - 1]), matrix.shape, kinds)


def get_plan(plans, index):
    return [np.split(own.values, own.starts[1:])[index] if isinstance(own, IndexLists) else own[index] for own in plans]


@pytest.mark.parametrize("seed", range(6))
def test_each_factor_has_the_pattern_of_dense_elimination(seed):
    pattern = draw_pattern(seed)
    families = find_block_groups(pattern)
    members = np.concatenate([family.entries.ravel() for family in families])
    assert sorted(members) == list(range(pattern.entries.shape[1]))
    for family in families:
        expected = family.rows[:, family.entry_row], family.columns[:, family.entry_column]
        np.testing.assert_array_equal(pattern.entries[:, family.entries], expected)
        matrix, links, factor = np.zeros(family.shape), np.zeros((family.shape[1],) * 2), family.factor
        matrix[family.entry_row, family.entry_column] = links[tuple(family.coupled)] = 1
        eliminated, kept = np.delete(matrix, factor.uneliminated, 1), matrix[:, factor.uneliminated]
        graph = np.block(
            [
                [eliminated @ eliminated.T, kept],
                [kept.T, (links + links.T)[factor.uneliminated][:, factor.uneliminated]],
            ]
        )
        graph = graph[factor.order][:, factor.order] > 0
        for k in range(len(graph)):
            below = k + 1 + np.flatnonzero(graph[k + 1 :, k])
            graph[np.ix_(below, below)] = True
            np.testing.assert_array_equal(factor.row[factor.start[k] : factor.start[k + 1]], below)


@pytest.mark.parametrize("max_operations", [symbolic.MAX_OPERATIONS, 2000])
@pytest.mark.parametrize("seed", range(6))
def test_a_block_does_not_depend_on_the_others(monkeypatch, seed, max_operations):
    monkeypatch.setattr(symbolic, "MAX_OPERATIONS", max_operations)
    monkeypatch.setattr(symbolic, "_SCREENED_NODES", 400)
    families = find_block_groups(draw_pattern(seed))
    plans = build_plans(families)
    assert any(family.factor is None for family in families) == (max_operations == 2000)

    monkeypatch.setattr(cpu_plan, "_SLOT_TABLE_SIZE", 0)
    for index, family in enumerate(families):
        lengths = np.diff(family.column_start)
        alone = symbolic.analyse(symbolic.describe_block(family.shape[0], lengths, family.entry_row, family.coupled))
        np.testing.assert_equal([(family.factor, family.operations)], alone)
        np.testing.assert_equal(get_plan(plans, index), get_plan(build_plans([family]), 0))
