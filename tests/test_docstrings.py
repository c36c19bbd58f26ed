"""The examples in the docstrings of the public names."""

import doctest

import pytest

import glinsat
import glinsat.jax

MODULES = glinsat, glinsat.sets, glinsat.distributions, glinsat.jax
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__ if name != "sets"]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_the_examples_run(public):
    runner = doctest.DocTestRunner()
    # The classes report `glinsat` as their module, so the finder must not filter their methods by module.
    for example in doctest.DocTestFinder().find(public, module=False, globs=dict(vars(glinsat.sets))):
        assert not runner.run(example).failed
