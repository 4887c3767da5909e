"""Where runs take place. In another process, a crash takes no other run with it."""

import math
import multiprocessing
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice

import psutil
import torch as th

from sb3_ext.distributed import cluster
from sb3_ext.study.cases import Case, Result, Run
from sb3_ext.utils.global_generators import globals_kept

Outcomes = Generator[tuple[Case, int, Result], None, None]
# Results then do not depend on the number of jobs.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


def in_this_process(runs: Iterable[Run]) -> Outcomes:
    for case, seed in runs:
        yield case, seed, _attempt(case, seed)


def on_this_machine(runs: Iterable[Run], jobs: int) -> Outcomes:
    """A run is taken from ``runs`` only when it can start, so it may depend on the outcomes so far.

    Loky sends what a notebook defines, and does not run the main script again. Each job has an executor of its own,
    since the death of a process fails all that its executor holds.
    """
    from loky import BrokenProcessPool, ProcessPoolExecutor
    from loky.process_executor import TerminatedWorkerError

    runs = iter(runs)
    idle: list[ProcessPoolExecutor] = []
    busy: dict[Future[Result], tuple[Run, ProcessPoolExecutor]] = {}
    try:
        while True:
            for run in islice(runs, jobs - len(busy)):
                executor = (
                    idle.pop()
                    if idle
                    else ProcessPoolExecutor(1, initializer=_start, initargs=[os.getpid()], env=_ONE_THREAD)
                )
                busy[executor.submit(_attempt, *run)] = run, executor
            if not busy:
                return
            for done in wait(busy, return_when=FIRST_COMPLETED).done:
                (run, executor), error = busy.pop(done), done.exception()
                if not isinstance(error, BrokenProcessPool):
                    idle.append(executor)
                result = done.result() if error is None else _failure(error)
                if isinstance(error, TerminatedWorkerError):  # Loky has the code only in its text.
                    code = "".join(re.findall(r"exit codes of the workers are .*\((-?\d+)\)", str(error)))
                    result = {"error": f"Its process died with exit code {code or 'unknown'}"}
                yield *run, result
    finally:
        for executor in (*idle, *(executor for _, executor in busy.values())):
            executor.shutdown(kill_workers=True)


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


def _start(parent: int) -> None:
    def end_with_the_parent() -> None:
        while (now := psutil.Process().parent()) is not None and now.pid == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_the_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    multiprocessing.set_start_method("spawn", force=True)  # Those of a `SubprocVecEnv` would not know loky's.


def _failure(error: BaseException) -> Result:
    return {"error": f"{type(error).__name__}: {error}", "traceback": "".join(traceback.format_exception(error))}


def _attempt(case: Case, seed: int) -> Result:
    threads, start, cpu_start = th.get_num_threads(), time.perf_counter(), time.process_time()
    th.set_num_threads(1)
    try:
        with globals_kept():
            result = case.train(seed)
        if not math.isfinite(result["score"]):
            raise FloatingPointError(f"The score is {result['score']}")
    except (Exception, SystemExit) as error:
        return _failure(error)
    finally:
        th.set_num_threads(threads)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return {**result, "seconds": round(seconds, 2), "cpu_seconds": round(cpu_seconds, 2)}
