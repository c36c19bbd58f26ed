name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    name: Lint, types, manual, examples and tests
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make test

  package:
    name: ${{ matrix.os }}, ${{ matrix.versions.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        versions:
          # The lower limits in pyproject.toml. Keep the two in step.
          - name: oldest
            python: "3.14"
            packages: torch==2.11.0 numpy==2.3.2 scipy==1.16.1 numba==0.63.0
          - name: newest
            python: "3.15"
            packages: torch numpy scipy numba
    env:
      OMP_NUM_THREADS: "1"
      PYTHONUTF8: "1"
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: ${{ matrix.versions.python }}
          activate-environment: true
      - name: Install the package, built as a wheel
        run: uv pip install ${{ matrix.versions.packages }} ".[dev]"
      - name: Test it, without the examples and their dependencies
        run: python -m pytest -q -n 2 --ignore tests/examples
      - name: Run it in an environment without torch
        run: >-
          uv run --isolated --no-project --with . python -c
          "import glinsat, numpy; assert glinsat.solve(numpy.zeros(3), glinsat.sets.simplex(3)).ok"
