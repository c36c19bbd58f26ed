"""A process that runs jobs, so that one which hangs or crashes costs only its own cell."""

import multiprocessing
import os
import sys
from contextlib import AbstractContextManager
from unittest import mock

from benchmarks.harness.memory import limit_to_half_of_memory

COMPILE_TIMEOUT = 300.0  # seconds, enough for any compilation
THREAD_LIMITS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"


class JobFailed(Exception):
    pass


class Worker(AbstractContextManager):
    """A job is a generator function. It yields the seconds allowed until its next yield, and returns its result."""

    def __init__(self, threads=None, checkout=None):
        """With `checkout`, the process imports glinsat from there."""
        self._threads, self._source, self._process = threads, [str(checkout / "src")] if checkout else [], None

    def _start(self):
        context = multiprocessing.get_context("spawn")  # a forked child cannot use torch's threads
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, self._threads))
        limits = dict.fromkeys(THREAD_LIMITS, str(self._threads)) if self._threads else {}
        with mock.patch.dict(os.environ, limits), mock.patch.object(sys, "path", self._source + sys.path):
            self._process.start()
        far_end.close()

    def run(self, job, *arguments):
        if self._process is None:
            self._start()
        self._pipe.send((job, arguments))
        kind, content = "allow", COMPILE_TIMEOUT
        while kind == "allow":
            kind, content = self._receive(content)
        if kind == "failed":
            self.stop()
            raise JobFailed(content)
        return content

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def __exit__(self, *_):
        self.stop()

    def _receive(self, seconds):
        try:
            return self._pipe.recv() if self._pipe.poll(seconds) else ("failed", f"over {seconds:g} s")
        except (EOFError, ConnectionError):
            return "failed", "the process died"


def _serve(pipe, threads):
    if threads and hasattr(os, "sched_setaffinity"):  # JAX sizes its pool by the cores that it may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    limit_to_half_of_memory()
    while True:
        job, arguments = pipe.recv()
        stages = job(*arguments)
        try:
            while True:
                pipe.send(("allow", next(stages)))
        except StopIteration as finish:
            pipe.send(("done", finish.value))
        except Exception as error:
            pipe.send(("failed", " ".join(f"{type(error).__name__}: {error}".split())[:80]))
