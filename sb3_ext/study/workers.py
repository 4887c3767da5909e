"""Where runs take place: in this process, in other processes of this machine, or on a Ray cluster.

Each of the three functions yields ``(case, seed, result)`` as the runs end. An error in a run becomes its result. In
another process, even a run that kills its process takes no other run with it.
"""

import math
import multiprocessing
import os
import pickle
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
from sb3_ext.study import sending
from sb3_ext.study.cases import Case, Result, Run
from sb3_ext.utils.global_generators import globals_kept

Outcomes = Generator[tuple[Case, int, Result], None, None]
# With one thread for each run, the results do not depend on the number of jobs.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
# How often a worker checks that its parent still lives, and so how long it may outlive a parent that was killed.
_PARENT_CHECK_SECONDS = 0.2


def in_this_process(runs: Iterable[Run]) -> Outcomes:
    """Do the runs one after another."""
    for case, seed in runs:
        yield case, seed, _attempt(case, seed)


def on_this_machine(runs: Iterable[Run], jobs: int) -> Outcomes:
    """Do the runs in ``jobs`` processes, which end when the generator is closed.

    A run is taken from ``runs`` only when it can start, so it may depend on the outcomes so far.
    """
    # Loky can send what a notebook defines, and does not run the main script again.
    from loky import BrokenProcessPool, ProcessPoolExecutor

    runs = iter(runs)
    # Each process has an executor of its own, since the death of a process fails all that its executor holds.
    idle: list[ProcessPoolExecutor] = []
    busy: dict[Future[Result], tuple[Run, ProcessPoolExecutor]] = {}
    try:
        while True:
            for case, seed in islice(runs, jobs - len(busy)):
                if idle:
                    executor = idle.pop()
                else:
                    executor = ProcessPoolExecutor(1, initializer=_init_worker, initargs=[os.getpid()], env=_ONE_THREAD)
                future = executor.submit(_attempt_pickled, sending.pickled(case), seed)
                busy[future] = ((case, seed), executor)
            if not busy:
                return
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                (case, seed), executor = busy.pop(future)
                if not isinstance(future.exception(), BrokenProcessPool):
                    idle.append(executor)
                yield case, seed, _result_of(future)
    finally:
        for executor in idle:
            executor.shutdown(kill_workers=True)
        for _, executor in busy.values():
            executor.shutdown(kill_workers=True)


def _result_of(future: Future[Result]) -> Result:
    """Give the result of a run in one of loky's processes, also if the process has died."""
    from loky.process_executor import TerminatedWorkerError

    error = future.exception()
    if error is None:
        return future.result()
    if isinstance(error, TerminatedWorkerError):  # Loky has the exit code only in its message.
        exit_code = "".join(re.findall(r"exit codes of the workers are .*\((-?\d+)\)", str(error)))
        return {"error": f"Its process died with exit code {exit_code or 'unknown'}"}
    return _failure(error)


def on_ray(runs: list[Run], address: str) -> Outcomes:
    """Do the runs on a Ray cluster, one for each CPU at a time."""
    ray = cluster.import_ray()
    with ray.init(address):
        task = ray.remote(num_cpus=1, max_retries=0)(_attempt_pickled)
        pending = {task.remote(sending.pickled(case), seed): (case, seed) for case, seed in runs}
        while pending:
            (reference,), _ = ray.wait(list(pending))
            case, seed = pending.pop(reference)
            try:
                result = ray.get(reference)
            except ray.exceptions.RayError as error:
                result = {"error": f"{type(error).__name__}: {error}"}
            yield case, seed, result


def _init_worker(parent_pid: int) -> None:
    """Prepare a new process of ``on_this_machine``."""
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    # The processes of a `SubprocVecEnv` would not know loky's start method.
    multiprocessing.set_start_method("spawn", force=True)


def _exit_with_parent(parent_pid: int) -> None:
    """Wait until the parent has gone, and then end this process."""
    while True:
        parent = psutil.Process().parent()
        if parent is None or parent.pid != parent_pid:
            os._exit(1)
        time.sleep(_PARENT_CHECK_SECONDS)


def _attempt_pickled(pickled_case: bytes, seed: int) -> Result:
    """Do one run in a worker. The case is unpickled here, since loky and Ray would not say why that failed."""
    try:
        case = pickle.loads(pickled_case)
    except Exception as error:
        return _failure(error)
    return _attempt(case, seed)


def _attempt(case: Case, seed: int) -> Result:
    """Do one run on one thread, and time it. The global random generators are left as they were."""
    n_threads = th.get_num_threads()
    start = time.perf_counter()
    cpu_start = time.process_time()
    th.set_num_threads(1)
    try:
        with globals_kept():
            result = case.train(seed)
        if not math.isfinite(result["score"]):
            raise FloatingPointError(f"The score is {result['score']}")
    except (Exception, SystemExit) as error:
        return _failure(error)
    finally:
        th.set_num_threads(n_threads)
    seconds = time.perf_counter() - start
    cpu_seconds = time.process_time() - cpu_start
    return {**result, "seconds": round(seconds, 2), "cpu_seconds": round(cpu_seconds, 2)}


def _failure(error: BaseException) -> Result:
    return {"error": f"{type(error).__name__}: {error}", "traceback": "".join(traceback.format_exception(error))}
