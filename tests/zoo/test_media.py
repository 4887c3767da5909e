"""Videos and plots."""

import os
import shutil
import subprocess
import sys

import pytest

SHORT = "--env-kwargs max_episode_steps:5"
# Copies its input to its output, so the joined video is the list of its parts.
FFMPEG = """#!/bin/sh
for word; do
    case $previous in -i) input=$word ;; copy) cp "$input" "$word" ;; esac
    previous=$word
done
"""


def test_record_video(cli, train):
    pytest.importorskip("moviepy")
    run = train("rainbow")
    cli("record_video --algo rainbow --env CartPole-v1 -n 3 --no-render")
    assert next(run.glob("videos/final-model-rainbow-*.mp4")).stat().st_size > 500


@pytest.mark.parametrize(("flags", "folder"), [([], "logs/c51/CartPole-v1_1/videos"), (["-o", "films"], "films")])
def test_record_training_films_each_checkpoint(train, tmp_path, flags, folder):
    pytest.importorskip("moviepy")
    train(flags="--save-freq 40")
    ffmpeg = tmp_path / "bin" / "ffmpeg"
    ffmpeg.parent.mkdir()
    ffmpeg.write_text(FFMPEG)
    ffmpeg.chmod(0o755)
    # A new process, as moviepy starts a program of its own when it is first imported.
    command = [sys.executable, "-m", "sb3_ext", "record_training", "--algo", "c51", "-n", "2", *flags]
    subprocess.run(command, check=True, env={**os.environ, "PATH": f"{ffmpeg.parent}:{os.environ['PATH']}"})
    films = tmp_path / folder
    names = sorted(path.name.split("-c51")[0] for path in films.iterdir())
    assert names == ["checkpoint-40", "final-model", "training.mp4"]
    # ffmpeg would read a relative path from the list's own folder.
    listed = (films / "training.mp4").read_text().splitlines()
    assert [line.split("-c51")[0] for line in listed] == [f"file {films}/checkpoint-40", f"file {films}/final-model"]


def test_record_training_needs_ffmpeg(cli, monkeypatch):
    pytest.importorskip("moviepy")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "ffmpeg" in cli("record_training --algo c51", fails=True)


@pytest.mark.parametrize(
    ("here", "flags"), [(".", "-o 'my films'"), (".", "-f 'a;b'"), (".", "-o '$HOME'"), ("my work", "")]
)
def test_record_training_gives_no_shell_a_path_that_it_would_misread(cli, tmp_path, monkeypatch, here, flags):
    pytest.importorskip("moviepy")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    (tmp_path / here).mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / here)
    assert "to a shell" in cli(f"record_training --algo c51 {flags}", fails=True)


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
def test_plots(cli, train, tmp_path):
    pytest.importorskip("seaborn")
    from matplotlib import pyplot as plt

    for _ in range(2):
        train("ext_dqn", f"-f 'logs[1]' --eval-freq 30 --eval-episodes 2 {SHORT}")
    with plt.rc_context():
        cli("plot_train -a ext_dqn -e CartPole-v1 -f 'logs[1]' -w 2")
        assert [set(line.get_ydata()) for line in plt.gca().lines] == [{5}, {5}]
        assert "5 +/- 0" in cli("all_plots -a ext_dqn -e CartPole-v1 -f 'logs[1]' -o results --no-display")
        cli("plot_from_file -i results.pkl -o figure.svg --skip-timesteps")
    plt.close("all")
    assert (tmp_path / "figure.svg").is_file()


def test_record_training_does_not_empty_a_folder_of_other_files(cli, tmp_path, monkeypatch):
    pytest.importorskip("moviepy")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(os, "system", lambda command: 0)
    for folder in ("logs/c51/CartPole-v1_1", "films"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "films/holiday.mp4").touch()
    assert "holiday.mp4" in cli("record_training --algo c51 -o films", fails=True)
    assert (tmp_path / "films/holiday.mp4").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plot_train -a rainbw -e CartPole-v1 -f logs", "Did you mean `rainbow`"),
        ("plot_train -a rainbow -e Cartpole-v1 -f logs", "Did you mean `CartPole-v1`"),
        ("all_plots -a rainbw -e CartPole-v1 -f logs --no-display", "Did you mean `rainbow`"),
        ("all_plots -a RAINBOW -e Cartpole-v1 -f logs --no-display", "Did you mean `CartPole-v1`"),
        ("all_plots -a rainbow", "required: -e/--env, -f/--exp-folders"),
        ("plot_from_file", "required: -i"),
    ],
)
def test_a_plot_of_runs_that_do_not_exist_is_refused(cli, tmp_path, line, message):
    pytest.importorskip("seaborn")
    (tmp_path / "logs/rainbow/CartPole-v1_1").mkdir(parents=True)
    assert message in cli(line, fails=True)
