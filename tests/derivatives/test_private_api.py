"""Torch's private API is used in one file, and a torch that lacks it still trains."""

import ast
import re
from pathlib import Path

import pytest

import glinsat
from tests.scripts import run_script

PACKAGE = Path(glinsat.__file__).parent
PRIVATE_FILE = PACKAGE / "_torch" / "private.py"
PIECES = [
    *re.findall(r'"(torch[\w.]*:[\w.]+)"', PRIVATE_FILE.read_text()),
    "torch.autograd.forward_ad:_current_level",
]


def torch_paths(tree):
    """The dotted name of everything that a file imports from torch, or reaches through such an import."""
    known = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in node.names:
                path = f"{node.module}.{name.name}" if isinstance(node, ast.ImportFrom) else name.name
                if path.split(".")[0] == "torch":
                    known[name.asname or name.name] = path
    yield from known.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            head, _, rest = text.partition(".")
            if head in known:
                yield f"{known[head]}.{rest}"


def test_only_one_file_uses_it():
    def is_private(file):
        return any(re.search(r"\._(?!_)", path) for path in torch_paths(ast.parse(file.read_text())))

    assert [file for file in PACKAGE.rglob("*.py") if is_private(file)] == [PRIVATE_FILE]


# Torch itself needs these names, so each is missing only while glinsat looks for it.
PROGRAM = """
import functools, importlib, sys, torch, torch._dynamo

hidden = []
for piece in sys.argv[1:]:
    module, path = piece.split(":")
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(module))
    hidden.append((owner, name, getattr(owner, name)))
    delattr(owner, name)
import glinsat
for entry in hidden:
    setattr(*entry)

layer, scores = glinsat.GLinSAT(glinsat.sets.simplex(4), regularizer="shannon"), torch.randn(4, requires_grad=True)
expected, total = torch.autograd.grad(scores.softmax(0)[0], scores)[0], torch.ones(1, requires_grad=True)
for _ in range(3):
    torch.testing.assert_close(torch.autograd.grad(layer(scores)[0], scores)[0], expected)
    grad_total = torch.autograd.grad(layer.solve(scores, b_eq=total).x[0], total)[0]
    torch.testing.assert_close(grad_total, scores.softmax(0)[:1])
    with torch.no_grad():
        torch.testing.assert_close(layer(scores), scores.softmax(0))
for mode in (torch.func.jacrev, torch.func.jacfwd):
    try:
        torch.testing.assert_close(mode(layer)(scores)[0], expected)
        print("works")
    except NotImplementedError as error:
        print(error)
"""
QUESTIONS = [piece for piece in PIECES if re.search("is_|has_|_are_|_len_|current|pytree", piece)]


@pytest.mark.parametrize(
    "hidden, outcome", [(PIECES, "upgrade glinsat"), (QUESTIONS, "works")], ids=["everything", "the-questions"]
)
def test_a_torch_that_lacks_it(hidden, outcome):
    assert run_script(PROGRAM, *hidden)[0].count(outcome) == 2
