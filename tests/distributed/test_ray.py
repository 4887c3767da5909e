"""Real Ray on loopback: a cluster of two nodes, and a program that starts its own Ray."""

import ipaddress
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch as th

import sb3_ext
from sb3_ext import A2C, A3C, DQN, distributed
from sb3_ext.distributed import cluster
from tests.distributed import envs
from tests.distributed.envs import AtStep, Tagged, assert_returns_stay_in_their_episodes

pytestmark = pytest.mark.slow

ray = pytest.importorskip("ray")
psutil = pytest.importorskip("psutil")  # Ray brings it.
ray.cloudpickle.register_pickle_by_value(envs)

# Only ever reached by a test that fails.
PATIENCE = 240
ENDLESS = 10**9


def until(function):
    """A callback that stops training once ``function`` holds, however slowly the workers start."""
    deadline = time.monotonic() + PATIENCE

    def step(callback):
        assert time.monotonic() < deadline
        return not function(callback)

    return AtStep(step)


def assert_all_end(processes):
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        try:
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process.cmdline()} is still running"
                time.sleep(0.1)
        except psutil.NoSuchProcess:
            pass


PROGRAM = """
import sys
import sb3_ext
assert "ray" not in sys.modules

def announce(local_names, _):
    if model.num_timesteps == 100:
        print("training", flush=True)
    return True

model = sb3_ext.A3C("MlpPolicy", "CartPole-v1", n_workers=1)
try:
    model.learn(10**9, announce)
except KeyboardInterrupt:
    model.save(sys.argv[1])
    print("Ray is running:", sys.modules["ray"].is_initialized(), flush=True)
    sys.stdin.read()
"""


def test_a_private_ray_stays_on_loopback_and_ctrl_c_leaves_a_model_and_no_process(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [sys.executable, "-c", PROGRAM, tmp_path / "model"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as program:
        try:
            assert "training\n" in program.stdout
            children = psutil.Process(program.pid).children(recursive=True)
            running = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
            sockets = [s for process in [psutil.Process(program.pid), *running] for s in process.net_connections()]
            hosts = {address.ip.removeprefix("::ffff:") for s in sockets for address in (s.laddr, s.raddr) if address}
            assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)
            assert not [child for child in running if "dashboard.py" in " ".join(child.cmdline())]

            os.killpg(program.pid, signal.SIGINT)  # The whole group, as a terminal does.
            assert "Ray is running: False\n" in program.stdout
            assert_all_end(children)
        finally:
            program.kill()
    assert sb3_ext.load(tmp_path / "model.zip").num_timesteps >= 100


@pytest.fixture(scope="module")
def two_nodes():
    from ray.cluster_utils import Cluster

    with cluster.loopback_only():
        nodes = Cluster()
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1, include_dashboard=False, **cluster.NO_ACCELERATORS)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture
def joined(two_nodes):
    if not ray.is_initialized():
        ray.init(two_nodes.address)


def test_actors_on_two_nodes_go_on_after_one_is_killed(two_nodes, monkeypatch):
    ray.shutdown()
    monkeypatch.setenv("RAY_ADDRESS", two_nodes.address)

    class Located(Tagged):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {**info, "node": ray.get_runtime_context().get_node_id()}

    processes, nodes, killed = {}, set(), []

    def kill_one_and_await_its_successor(callback):
        worker, info = callback.locals["worker"], callback.locals["infos"][0]
        if info["pid"] not in processes:
            processes[info["pid"]] = psutil.Process(info["pid"])
        if not killed:
            nodes.add(info["node"])
            if len(processes) == 2:
                killed.append(worker)
                processes[info["pid"]].kill()
        return len(processes) == 3 and worker == killed[0]

    model = DQN("MlpPolicy", Tagged(), gamma=1.0, n_steps=3, prioritized=True, learning_starts=0, train_freq=32)
    with pytest.warns(UserWarning, match="died at step .* is replaced"):
        distributed.learn(model, Located, ENDLESS, 2, callback=until(kill_one_and_await_its_successor))
    assert nodes == {node.node_id for node in two_nodes.list_all_nodes()}
    assert model._n_updates == (model.num_timesteps - 1) // 32
    assert_returns_stay_in_their_episodes(model)
    assert not ray.is_initialized()
    assert_all_end(processes.values())


def test_a3c_does_not_wait_for_a_stalled_worker_and_closes_the_environments(joined, tmp_path):
    class OneStalls(Tagged):
        def __init__(self):
            super().__init__()
            try:
                (tmp_path / "stalled").mkdir()
            except FileExistsError:
                return
            while not (tmp_path / "go").exists():
                time.sleep(0.1)

        def close(self):
            (tmp_path / f"closed {os.getpid()}").touch()

    # Torch's thread pool is in use from here on, which would hang a forked worker.
    threads = th.get_num_threads()
    th.set_num_threads(2)
    A2C("MlpPolicy", Tagged(), n_steps=200, policy_kwargs={"net_arch": [512, 512]}).learn(200)
    th.set_num_threads(threads)

    model, first_seen = A3C("MlpPolicy", Tagged(), make_env=OneStalls), {}

    def release_after_ten_updates(callback):
        first_seen.setdefault(callback.locals["worker"], model._n_updates)
        if model._n_updates == 10:
            (tmp_path / "go").touch()
        return len(first_seen) == 2

    model.learn(ENDLESS, until(release_after_ten_updates))
    assert max(first_seen.values()) >= 10
    assert len(list(tmp_path.glob("closed *"))) == 2
    assert ray.is_initialized()


def test_an_error_in_the_environment_reaches_the_caller_with_its_traceback(joined):
    def broken_sensor():
        raise KeyError("no reading")

    with pytest.raises(KeyError, match=r"(?s)worker 0.*in step.*in broken_sensor.*no reading"):
        distributed.learn(DQN("MlpPolicy", Tagged()), lambda: Tagged(fail=broken_sensor), 100, 1)


def test_the_code_in_the_manual_runs(joined, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    monkeypatch.chdir(tmp_path)
    assert blocks
    for block in blocks:
        names = {"__name__": "manual"}
        exec(re.sub(r"n_workers=\d+", "n_workers=1", re.sub(r"\d+_000", "1200", block)), names)
        assert names["model"].num_timesteps >= 1200 and names["model"]._n_updates > 0
