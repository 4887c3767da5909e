"""Runs in other processes, where a crash takes no other run with it."""

import math
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Generator
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import torch as th

from sb3_ext.compare.study import Case, Result, Run
from sb3_ext.distributed import cluster

Outcomes = Generator[tuple[Case, int, Result], None, None]


def on_this_machine(runs: list[Run], jobs: int) -> Outcomes:
    """A ``ProcessPoolExecutor`` would fail every run when one process dies."""
    context, waiting = multiprocessing.get_context("spawn"), runs[::-1]
    processes: dict[Any, Any] = {}
    busy: dict[Any, Run] = {}
    pipe: Any
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                if (pipe := next(iter(processes.keys() - busy.keys()), None)) is None:
                    pipe, other_end = context.Pipe()
                    (process := context.Process(target=_serve, args=(other_end,))).start()
                    processes[pipe] = process
                    other_end.close()
                busy[pipe] = waiting.pop()
                pipe.send_bytes(cloudpickle.dumps(busy[pipe]))
            for pipe in wait(busy):
                try:
                    result = pipe.recv()
                except (EOFError, ConnectionError):
                    (process := processes.pop(pipe)).join()
                    result = {"error": f"Its process died with exit code {process.exitcode}"}
                yield *busy.pop(pipe), result
    finally:
        for process in processes.values():
            process.terminate()
            process.join()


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


def _serve(pipe: Connection) -> None:
    def end_with_the_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends its workers.
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    while True:
        pipe.send(_attempt(*pipe.recv()))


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
