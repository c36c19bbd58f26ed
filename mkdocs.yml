site_name: glinsat
site_description: A differentiable PyTorch layer whose output satisfies bounded linear constraints.
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - Quick start: index.md
  - Recipes: recipes.md
  - Guide:
      - What the layer computes: function.md
      - Constraints and batches: constraints.md
      - Constraints from CVXPY: cvxpy.md
      - Theta and the regulariser: theta.md
      - Gradients: gradients.md
      - Sampling: sampling.md
      - Failures: failures.md
      - Methods and limits: methods.md
      - On a GPU: gpu.md
      - JAX: jax.md
      - Deployment: deployment.md
      - Coming from another library: migrating.md
  - Examples:
      - Travelling salesman: examples/tsp.md
      - Partial matching: examples/matching.md
      - Portfolio: examples/portfolio.md
      - Unit commitment: examples/unit-commitment.md
      - Optimal power flow: examples/power-flow.md
      - DC3's problems: examples/dc3.md
      - Resource allocation: examples/allocation.md
  - Benchmarks: benchmarks.md
  - Reference: reference.md
  - Architecture: architecture.md
