"""`sb3-ext compare`, on tiny runs."""

import csv
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest

pytest.importorskip("rl_zoo3")

import sb3_ext
from sb3_ext.cli import main
from sb3_ext.distributed import cluster
from sb3_ext.study import workers

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TINY = "default: {policy: MlpPolicy, n_timesteps: 20, learning_starts: 10, buffer_size: 100, batch_size: 4}"
PAYS = "--env Pays-v0 --gym-packages compared_envs -conf tiny.yml --algo dqn --eval-episodes 2"


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Runs the command in a fresh folder, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(HERE)
    Path("tiny.yml").write_text(TINY)

    def run(line, status=0):
        capsys.readouterr()
        actual, printed = main(["compare", *shlex.split(line)]), "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return run


@pytest.fixture
def trained(monkeypatch):
    """Trains in this process, since a worker takes seconds to start. Lists the variant and seed of each run."""
    started = []

    def in_turn(runs, jobs):
        started.extend((case.variant, seed) for case, seed in runs)
        return workers.in_this_process(runs)

    monkeypatch.setattr(workers, "on_this_machine", in_turn)
    return started


def table(*columns):
    with open("study/results.csv", newline="") as file:
        return [tuple(row[name] for name in columns) for row in csv.DictReader(file)]


def test_the_score_is_that_of_the_model_that_train_gives(compare, trained):
    flags = "--env CartPole-v1 --algo c51 -n 300 --hyperparams learning_starts:100 normalize:true backend:torch"
    compare(f"{flags} --seeds 1 --first-seed 3")
    assert main(["train", *flags.split(), "--seed", "3"]) == 0
    model = sb3_ext.load("logs/c51/CartPole-v1_1/CartPole-v1.zip")
    score = sb3_ext.evaluate(model, "CartPole-v1", 20, seed=10_000).mean()
    assert table("env", "algo", "variant", "seed", "score", "steps") == [
        ("CartPole-v1", "c51", "default", "3", str(score), "300")
    ]
    assert Path("study/curves.png").read_bytes().startswith(b"\x89PNG")


def test_variants_multiply_and_reach_training_and_scoring(compare, trained):
    vary = """--vary "env_kwargs:dict(pay=2, trouble='a,)'),{'pay':5}" --vary n_timesteps:12,16"""
    compare(f"{PAYS} {vary} --hyperparams normalize:true --seeds 1")
    assert table("variant", "score", "steps") == [
        ("env_kwargs:dict(pay=2, trouble='a,)') n_timesteps:12", "4.0", "12"),
        ("env_kwargs:dict(pay=2, trouble='a,)') n_timesteps:16", "4.0", "16"),
        ("env_kwargs:{'pay':5} n_timesteps:12", "10.0", "12"),
        ("env_kwargs:{'pay':5} n_timesteps:16", "10.0", "16"),
    ]
    assert json.loads(Path("study/runs.jsonl").read_text().splitlines()[-1])["curve"] == [None] * 2 + [10] * 18


def test_an_ablation_changes_one_thing_at_a_time_also_in_a_module_config(compare, trained):
    Path("tiny_module.py").write_text("hyperparams = {'default': dict(policy='MlpPolicy', n_timesteps=4)}")
    compare(f"{PAYS} -conf tiny_module --seeds 1 --ablate n_timesteps:8 'env_kwargs:dict(pay=3)'")
    assert table("score", "steps") == [("2.0", "4"), ("2.0", "8"), ("6.0", "4")]


def test_only_what_is_missing_is_trained_and_settings_never_mix(compare, trained):
    compare(f"{PAYS} --seeds 1")
    compare(f"{PAYS} --seeds 2 --vary batch_size:4,2")  # 4 is what the config says.
    assert trained == [("default", 0), ("batch_size:2", 0), ("batch_size:4", 1), ("batch_size:2", 1)]
    Path("tiny.yml").write_text(TINY.replace("}", ", env_kwargs: {pay: 3}}"))
    compare(f"{PAYS} --seeds 1")
    assert table("score") == [("6.0",)]
    Path("tiny.yml").write_text(TINY)
    compare(f"{PAYS} --seeds 2")
    assert table("score") == [("2.0",)] * 2 and len(trained) == 5
    for other in ("-n 24", "--eval-episodes 3"):
        assert "0 of 2" in compare(f"{PAYS} --seeds 2 --jobs 0 {other}")


def test_a_changed_function_is_another_setting(compare, trained):
    for rate in (0.1, 0.1, 0.2):
        entry = f"dict(policy='MlpPolicy', n_timesteps=4, learning_rate=lambda _: {rate})"
        Path("config.py").write_text(f"hyperparams = dict(default={entry})")
        compare(f"{PAYS.replace('dqn', 'ext_dqn')} -conf config.py --seeds 1")
    assert len(trained) == 2


OWN_CODE = {
    "changing_env": "import gymnasium as gym, compared_envs\n"
    "def make(**unused):\n    import changing_rule\n    return compared_envs.Pays(changing_rule.PAY * %s)\n"
    "gym.register('Changing-v0', make, max_episode_steps=2)",
    "changing_rule": "PAY = %s",
    "changing_wrapper": "import gymnasium as gym\nclass Bonus(gym.Wrapper): size = %s",
}


def test_runs_of_other_code_are_trained_again_and_kept_for_when_it_returns(compare, trained):
    line = "--env Changing-v0 --gym-packages changing_env -conf tiny.yml --algo dqn --seeds 1 --eval-episodes 1"
    line += " --hyperparams env_wrapper:changing_wrapper.Bonus"

    def with_code(changed, flags="", status=0):
        for name, source in OWN_CODE.items():
            Path(f"{name}.py").write_text(source % ("3.0" if name == changed else 1))
            sys.modules.pop(name, None)
        gym.registry.pop("Changing-v0", None)
        printed = compare(f"{line} {flags}", status)
        return printed if flags else (table("score")[0][0], len(trained))

    assert with_code(None) == ("2.0", 1)
    Path("unused.py").write_text("")
    assert with_code(None) == ("2.0", 1)
    assert "left as it is" in with_code("changing_env", "--jobs 0", status=1) and table("score")[0][0] == "2.0"
    assert [with_code(name) for name in OWN_CODE] == [("6.0", 2), ("6.0", 3), ("2.0", 4)]
    assert with_code(None) == ("2.0", 4)
    for name in OWN_CODE:
        sys.modules.pop(name, None)


def test_a_changed_file_among_the_arguments_or_another_library_version_counts(compare, trained, monkeypatch):
    line = f"""{PAYS} --seeds 1 --hyperparams "env_kwargs:dict(trouble='map.txt')" """
    for text in ("a", "a", "b"):
        Path("map.txt").write_text(text)
        compare(line)
    assert len(trained) == 2
    monkeypatch.setattr(gym, "__version__", "99")
    assert "all 1 runs" in compare(f"{line} --jobs 0", status=1)
    assert "has changed: 1" in compare(line)
    assert len(trained) == 3


@pytest.mark.parametrize(
    "flags, status, message",
    [
        ("--env CartPol-v1", 2, "Did you mean `CartPole-v1`"),
        ("--algo rainbw", 2, "Did you mean `rainbow`"),
        ("--vary n_step:1,3", 1, "Did you mean `n_steps`"),
        ("--vary gamma:0.9,2", 1, "c51 gamma:2: `gamma` must be"),
        ("--vary v_min:0,1000", 1, "`v_min` must be below"),
        ("--algo dqn --vary double_q:false,true", 1, "dqn double_q:false: .*double_q"),
        ("--algo naf", 1, "naf default: .*Discrete"),
        ("--vary n_steps", 2, "--vary takes"),
        ("--vary n_steps:1,,3", 2, "--vary takes"),
        ("--vary 'policy_kwargs:dict(net_arch=[8,8),None'", 2, "closed brackets"),
        ("--vary n_steps:1,3 --hyperparams n_steps:2", 2, "set twice"),
        ("--ablate noisy", 2, "NAME:VALUE"),
        ("--seeds 0", 1, "--seeds"),
        ("-n 0", 1, "-n"),
        ("--ray head", 2, "HOST:PORT"),
    ],
)
def test_a_mistake_stops_it_before_any_run(compare, trained, flags, status, message):
    assert re.search(message, compare(f"--env CartPole-v1 --algo c51 {flags}", status))
    assert not trained and not Path("study").exists()


@pytest.mark.parametrize("gamma", ["2", "lin_0.9"])
def test_a_value_that_stock_sb3_would_take_is_refused(compare, trained, gamma):
    assert "`gamma` must be" in compare(f"{PAYS} --vary gamma:0.9,{gamma}", 1)


def test_an_address_with_no_cluster_is_refused(compare):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "no Ray cluster" in compare(f"{PAYS} --ray 127.0.0.1:{unused.getsockname()[1]}", 2)


def test_other_peoples_files_are_not_replaced(compare):
    Path("summary.md").write_text("mine")
    assert "would be lost" in compare(f"{PAYS} -f .", 1)
    Path("runs.jsonl").touch()
    assert "would be lost" in compare(f"{PAYS} -f .", 1)
    assert Path("summary.md").read_text() == "mine"
    Path("summary.md").rename("runs.jsonl")
    assert "not the file of a study" in compare(f"{PAYS} -f .", 1) and Path("runs.jsonl").read_text() == "mine"


@pytest.mark.parametrize("name", ["results.csv", "summary.md", "curves.png"])
def test_an_edited_report_is_not_replaced(compare, name):
    compare(f"{PAYS} --jobs 0")
    report = Path("study", name)
    edited = report.read_bytes() + b"my notes"
    report.write_bytes(edited)
    assert name in compare(f"{PAYS} --jobs 0", 1) and report.read_bytes() == edited
    report.unlink()
    compare(f"{PAYS} --jobs 0")


TROUBLE = f"""{PAYS} --seeds 2 --vary "env_kwargs:dict(trouble='exit'),dict(trouble='raise'),dict(pay=4)" """


def test_crashes_stop_no_other_run_and_are_tried_again(compare, request):
    Path("exit").touch(), Path("raise").touch()
    assert "2 of the runs crashed" in compare(f"{TROUBLE} --jobs 2", 1)
    assert table("score") == [("2.0",), ("",), ("2.0",), ("",), ("8.0",), ("8.0",)]
    summary = Path("study/summary.md").read_text()
    assert "exit code 7" in summary and "RuntimeError: out of order" in summary

    os.remove("exit"), os.remove("raise")
    trained = request.getfixturevalue("trained")
    compare(TROUBLE)
    assert [seed for _, seed in trained] == [1, 1] and "crashed" not in Path("study/summary.md").read_text()


def until(holds):
    deadline = time.monotonic() + 240
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("stop, status", [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_kill_or_ctrl_c_loses_no_finished_run_and_leaves_no_worker(compare, trained, stop, status):
    line = f"""{PAYS} --seeds 2 --hyperparams "env_kwargs:dict(trouble='stall')" """
    Path("stall").touch()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parents[1])])}
    command = [sys.executable, "-m", "sb3_ext", "compare", *shlex.split(line)]
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits ignoring it.
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, preexec_fn=heeding) as process:
        until(lambda: (Path("pid").exists() and table("seed")) or process.poll() is not None)
        process.send_signal(stop)
        process.communicate(timeout=60)  # The worker holds the pipe open for as long as it lives.
    assert process.returncode == status and table("seed", "score") == [("0", "2.0")]
    os.remove("stall")
    compare(line)
    assert trained == [("default", 1)] and len(table("seed")) == 2


def test_ray_gives_the_same_scores_and_reports_a_dead_worker(compare, request, monkeypatch):
    pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(HERE), str(HERE.parents[1])]))
    line = "--env CartPole-v1 Pays-v0 --gym-packages compared_envs -conf tiny.yml --algo dqn --seeds 2"
    Path("exit").touch()
    Path("tiny.yml").write_text(
        f"{TINY}\nPays-v0: {{policy: MlpPolicy, n_timesteps: 4, env_kwargs: {{trouble: exit}}}}"
    )
    with cluster.loopback_only():
        nodes = Cluster()
        try:
            nodes.add_node(num_cpus=1, include_dashboard=False, **cluster.NO_ACCELERATORS)
            assert "WorkerCrashedError" in compare(f"{line} --ray {nodes.address}", 1)
        finally:
            nodes.shutdown()
    on_ray = table("score")
    shutil.rmtree("study"), os.remove("exit")
    request.getfixturevalue("trained")
    compare(line)
    assert on_ray == [*table("score")[:3], ("",)]


def test_the_commands_in_the_docs_are_accepted(compare):
    text = (HERE.parents[1] / "docs" / "compare.md").read_text().replace("\\\n", "")
    lines = re.findall(r"^sb3-ext compare (.*)", text, re.MULTILINE)
    assert len(lines) > 2
    for line in lines:
        assert "| 0 of " in compare(re.sub(r"--(ray|jobs) \S+", "", line) + " --jobs 0")
