"""The layout of the source, and the code in the manual."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "glinsat"

# A part may import only from the parts after it.
LAYERS = [
    *(
        "__init__",
        "_old_names",
        "jax",
        "_jax",
        "distributions",
        "_torch",
        "_export",
        "_conflict",
        "_decode",
        "_sampling",
        "_host_call",
        "_basis",
        "sets",
        "_functional",
        "_call",
        "_graph_call",
        "_problem",
        "_derivatives",
    ),
    *(
        "_planner",
        "_entries",
        "_memory",
        "_options",
        "_solution",
        "_runtime",
        "_codegen",
    ),
    *("_solver", "_symbolic", "_context", "_status"),
    *("_arrays", "_format", "_extras"),
]


@pytest.mark.parametrize("file", sorted(PACKAGE.rglob("*.py")), ids=lambda file: str(file.relative_to(PACKAGE)))
def test_imports_point_one_way(file):
    """Only `_torch` and `distributions` import torch. A lower part may import `_torch` inside a function."""
    part, module = file.relative_to(PACKAGE).parts[0].removesuffix(".py"), ast.parse(file.read_text())
    for node in ast.walk(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for path in (f"{prefix}{name.name}.__init__".split(".") for name in node.names):
                assert path[0] != "torch" or part in ("_torch", "distributions")
                if path[0] == "glinsat" and (path[1] != "_torch" or node in module.body):
                    assert LAYERS.index(path[1]) >= LAYERS.index(part)


PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert len(blocks) == page.read_text().count("```python")
    namespace = {"__name__": "manual"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)
