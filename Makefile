PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

# The install writes no bytecode, since most modules never load. Python must write it on first import instead.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest benchmark gpu

demo: .venv/installed
	$(BIN)/python -m examples.portfolio --quick --out out/demo

# The checks run beside the tests, so that neither core idles.
test: .venv/installed
	$(MAKE) --no-print-directory --jobs=2 lint pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mkdocs build --strict --quiet

pytest: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

# uv downloads and unpacks torch's gigabytes on every core, and pip on one.
.venv/installed: pyproject.toml examples/requirements.txt examples/requirements-data.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -e ".[dev]" -r examples/requirements.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps -r examples/requirements-data.txt
	touch $@

benchmark: .venv-benchmark/installed
	.venv-benchmark/bin/python -m benchmarks.wide $(ARGS)

gpu: .venv/installed .venv-benchmark/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 4 tests/gpu
	.venv-benchmark/bin/python -m benchmarks.gpu $(ARGS)

.venv-benchmark/installed: pyproject.toml benchmarks/requirements.txt
	test -d .venv-benchmark || $(PYTHON) -m venv .venv-benchmark
	.venv-benchmark/bin/pip install --quiet --no-compile -e ".[torch]" -r benchmarks/requirements.txt
	.venv-benchmark/bin/pip install --quiet --no-deps qpth==0.0.18
	touch $@
