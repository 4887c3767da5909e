"""Videos and plots."""

import os
import shutil

import pytest

SHORT = "--env-kwargs max_episode_steps:5"


def test_record_video(cli, train):
    pytest.importorskip("moviepy")
    run = train("rainbow")
    cli("record_video --algo rainbow --env CartPole-v1 -n 3 --no-render")
    assert next(run.glob("videos/final-model-rainbow-*.mp4")).stat().st_size > 500


def test_record_training_films_each_checkpoint(cli, train, monkeypatch):
    pytest.importorskip("moviepy")
    run = train(flags="--save-freq 40")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "ffmpeg" in cli("record_training --algo c51", fails=True)

    def ffmpeg(command):
        """The zoo's own captioning and joining. It deletes the captioned files afterwards."""
        for word in command.split():
            if word.endswith("_with_text.mp4"):
                open(word, "w").close()

    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(os, "system", ffmpeg)
    cli("record_training --algo c51 -n 2")
    assert sorted(path.name.split("-c51")[0] for path in run.glob("videos/*")) == ["checkpoint-40", "final-model"]


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
def test_plots(cli, train, tmp_path):
    pytest.importorskip("seaborn")
    from matplotlib import pyplot as plt

    for _ in range(2):
        train("ext_dqn", f"--eval-freq 30 --eval-episodes 2 {SHORT}")
    with plt.rc_context():
        cli("plot_train -a ext_dqn -e CartPole-v1 -f logs -w 2")
        assert [set(line.get_ydata()) for line in plt.gca().lines] == [{5}, {5}]
        assert "5 +/- 0" in cli("all_plots -a ext_dqn -e CartPole-v1 -f logs -o results --no-display")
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
