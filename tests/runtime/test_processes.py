"""Threads, forks, signals and lifetimes."""

import gc
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from glinsat import Constraints, GLinSAT, project, sets
from glinsat._planner import structures
from glinsat._runtime.cpu import threads

PRELUDE = "import sys, torch, glinsat\ntorch.set_num_threads(2)\nlayer = glinsat.GLinSAT(glinsat.sets.assignment(12))\n"


def run_script(body, prelude=PRELUDE):
    command = [sys.executable, "-c", prelude + textwrap.dedent(body)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_calls_from_several_threads():
    layer, batches = GLinSAT(sets.assignment(12)), torch.randn(24, 40, 144)

    def step(scores):
        x = layer(scores.requires_grad_())
        return torch.stack([x, *torch.autograd.grad(x, scores, scores)])

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(step, batches), map(step, batches)))


@pytest.mark.parametrize("openmp", [True, False])
def test_the_thread_count_changes_nothing(monkeypatch, openmp):
    layer, scores, answers = GLinSAT(sets.assignment(12)), torch.randn(100, 144), []
    if not openmp:
        monkeypatch.setattr(threads, "find_openmp_entry", lambda: 0)
    for count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        answers.append(layer(scores))
    assert torch.equal(*answers)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_after_the_parent_has_used_its_threads():
    script = """
        scores = torch.randn(2, 100, 144)
        expected = layer(scores)
        loader = torch.utils.data.DataLoader(
            scores, batch_size=None, collate_fn=layer, num_workers=2, multiprocessing_context="fork"
        )
        print(all(map(torch.equal, loader, expected)), "torch._dynamo" in sys.modules)
    """
    assert run_script(script) == "True False"


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_children_forked_before_the_import_and_before_the_first_solve():
    """By then torch has started its OpenMP team, whose threads a child lacks. A sandbox may report no process flags."""
    script = """
        import multiprocessing, pathlib, torch

        def solve(has_flags):
            if not has_flags:
                read = pathlib.Path.read_bytes
                pathlib.Path.read_bytes = lambda path: b"1 (a) R 0 0 0 0 0 0" if path.name == "stat" else read(path)
            import glinsat

            assert abs(glinsat.project(scores, glinsat.sets.assignment(10)).numpy().sum() - 640) < 0.01

        def solve_in_children():
            for has_flags in (True, False):
                child = multiprocessing.get_context("fork").Process(target=solve, args=(has_flags,), daemon=True)
                child.start()
                child.join(45)
                print(child.exitcode)

        torch.set_num_threads(2)
        scores = torch.randn(1_000_000).exp()[:6400].view(64, 100)
        solve_in_children()
        import glinsat

        solve_in_children()
    """
    assert run_script(script, prelude="").split() == ["0"] * 4


def test_solves_after_the_main_thread_has_ended():
    script = """
        import atexit, threading
        from glinsat._runtime.cpu import engine, threads

        threads.find_openmp_entry = lambda: 0
        scores = torch.randn(100, 144)
        expected = layer(scores)

        def solve_short_and_long():
            if threading.current_thread() is not threading.main_thread():
                threading.main_thread().join()
            is_same = torch.equal(layer(scores), expected)
            engine._LONG_WORK = 0  # for programs that are made from here on
            print(is_same and torch.equal(glinsat.project(scores, layer.constraints, max_iter=499), expected))

        threading.Thread(target=solve_short_and_long).start()
        atexit.register(solve_short_and_long)
    """
    assert run_script(script).split() == ["True", "True"]


def test_a_process_that_can_start_no_thread(monkeypatch):
    def refuse_thread(_):
        raise RuntimeError("can't start new thread")

    scores = torch.randn(100, 144)
    expected = project(scores, sets.assignment(12))
    monkeypatch.setattr("threading.Thread.start", refuse_thread)
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr("glinsat._runtime.cpu.engine._LONG_WORK", 0)
    assert torch.equal(project(scores, sets.assignment(12), max_iter=498), expected)  # which makes a new program


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer signal")
def test_ctrl_c_stops_a_long_solve_and_the_layer_lives_on():
    script = """
        import signal
        from glinsat._runtime.cpu import threads

        scores = torch.randn(100_000, 144)
        expected = layer(scores[:4])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        start_workers = threads._pool.start_workers

        def start_workers_with_alarm(count):  # so that the signal comes during the solve, however slow the set-up was
            del threads._pool.start_workers
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            return start_workers(count)

        threads._pool.start_workers = start_workers_with_alarm
        try:
            layer(scores)
        except KeyboardInterrupt as interrupt:
            import traceback

            print(any(frame.name == "run_interruptibly" for frame in traceback.extract_tb(interrupt.__traceback__)))
        print(torch.equal(layer(scores[:4]), expected))
    """
    assert run_script(script).split() == ["True", "True"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(engine="torch"),
        dict(linear_solver="cg"),
        dict(method="apdagd"),
        dict(regularizer="euclidean", method="active-set"),
        dict(regularizer="euclidean", metric=torch.eye(6) + 0.1),
    ],
    ids=lambda options: " ".join(options) or "default",
)
def test_a_dropped_set_is_freed_without_the_collector(mixed, options):
    def use():
        rows = Constraints(**mixed)
        layer, scores = GLinSAT(rows, **options), torch.randn(3, 6, requires_grad=True)
        for _ in range(2):  # the second call takes the prepared path
            (layer(scores) + project(scores, rows, **options)).square().sum().backward()
        sides = torch.tensor(mixed["b_eq"]) + torch.tensor([[0.0], [0.0], [100.0]])
        layer.solve(scores, b_eq=sides.requires_grad_()).x.square().sum().backward()
        structures._analyse_pattern.cache_clear()  # it keeps the last few patterns on purpose
        return weakref.ref(layer), weakref.ref(rows)

    use()  # compiling leaves cycles of its own
    gc.collect()
    gc.disable()
    try:
        constants, references = set(structures._caches), use()
        assert [reference() for reference in references] == [None, None]
        assert set(structures._caches) <= constants
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        assert not [
            type(left)
            for left in gc.garbage
            if type(left).__module__.startswith("glinsat") or isinstance(left, torch.Tensor)
        ]
    finally:
        gc.set_debug(0), gc.garbage.clear(), gc.enable()
