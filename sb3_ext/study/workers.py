"""Runs in other processes, where a crash takes no other run with it."""

import math
import multiprocessing
import os
import pickle
import threading
import time
import traceback
from collections.abc import Generator
from concurrent.futures import Future, as_completed

import cloudpickle
import torch as th

from sb3_ext.distributed import cluster
from sb3_ext.study.cases import Case, Result, Run

Outcomes = Generator[tuple[Case, int, Result], None, None]


def on_this_machine(runs: list[Run], jobs: int) -> Outcomes:
    """A ``ProcessPoolExecutor`` would fail every run when one process dies."""
    from pebble import ProcessExpired, ProcessPool

    context = multiprocessing.get_context("spawn")
    pool = ProcessPool(min(jobs, len(runs)), initializer=_end_with_the_parent, context=context)
    try:
        pending: dict[Future[Result], Run] = {
            pool.schedule(_attempt_pickled, [cloudpickle.dumps(run)]): run for run in runs
        }
        for done in as_completed(pending):
            error = done.exception()
            cause = (
                f"Its process died with exit code {error.exitcode}"
                if isinstance(error, ProcessExpired)
                else repr(error)
            )
            yield *pending[done], done.result() if error is None else {"error": cause}
    finally:
        pool.stop()
        pool.join()


def on_ray(runs: list[Run], address: str) -> Outcomes:
    ray = cluster.import_ray()
    with ray.init(address):
        task = ray.remote(num_cpus=1, max_retries=0)(_attempt)
        pending = {task.remote(*run): run for run in runs}
        while pending:
            (done,), _ = ray.wait(list(pending))
            try:
                result = ray.get(done)
            except ray.exceptions.RayError as error:
                result = {"error": f"{type(error).__name__}: {error}"}
            yield *pending.pop(done), result


def _end_with_the_parent() -> None:
    def wait() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _attempt_pickled(run: bytes) -> Result:
    return _attempt(*pickle.loads(run))


def _attempt(case: Case, seed: int) -> Result:
    th.set_num_threads(1)  # Results then do not depend on the number of jobs.
    start, cpu_start = time.perf_counter(), time.process_time()
    try:
        result = case.train(seed)
        if not math.isfinite(result["score"]):
            raise FloatingPointError(f"The score is {result['score']}")
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return {**result, "seconds": round(seconds, 2), "cpu_seconds": round(cpu_seconds, 2)}
