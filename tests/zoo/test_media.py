"""Videos and plots."""

import os
import shutil
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

SHORT = "--env-kwargs max_episode_steps:5"


@pytest.fixture
def frames(tmp_path, monkeypatch):
    """Puts moviepy's ffmpeg on the path, and gives a way to count a video's frames."""
    pytest.importorskip("moviepy")
    import imageio_ffmpeg

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ffmpeg").symlink_to(imageio_ffmpeg.get_ffmpeg_exe())
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return lambda path: imageio_ffmpeg.count_frames_and_secs(str(path))[0]


def test_record_video_replaces_only_its_own(cli, train, frames):
    run, line = train("rainbow"), "record_video --algo rainbow --env CartPole-v1 -n 3 --no-render"
    cli(line), cli(line)
    (video,) = run.glob("videos/final-model-rainbow-*.mp4")
    assert frames(video) == 4
    video.write_text("edited")
    assert video.name in cli(line, fails=True) and video.read_text() == "edited"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "folder"), [("", "logs/c51/CartPole-v1_1/videos"), ("-o 'my $films;'", "my $films;")]
)
def test_record_training_films_each_checkpoint_and_replaces_only_its_own(cli, train, frames, flags, folder):
    train(flags="--save-freq 40")
    line, films = f"record_training --algo c51 -n 2 {flags}", Path(folder)
    films.mkdir()
    for name in ("final-model-talk.mp4", "training.mp4"):
        (films / name).write_text("mine")
    assert "training.mp4" in cli(line, fails=True) and (films / "training.mp4").read_text() == "mine"
    (films / "training.mp4").unlink()
    cli(line), cli(line)
    names = sorted(path.name.split("-c51")[0] for path in films.glob("*.mp4"))
    assert names == ["checkpoint-40", "final-model", "final-model-talk.mp4", "training.mp4"]
    assert frames(films / "training.mp4") == 2 * 3 and (films / "final-model-talk.mp4").read_text() == "mine"


def test_record_training_needs_ffmpeg(cli, monkeypatch):
    pytest.importorskip("moviepy")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "ffmpeg" in cli("record_training --algo c51", fails=True)


def test_record_training_gives_no_shell_a_path_that_it_would_misread(cli, frames, tmp_path, monkeypatch):
    (tmp_path / "a b").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a b"))
    assert "to a shell" in cli("record_training --algo c51", fails=True)


@pytest.mark.slow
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
        for name in ("figure.svg", "figure.svg", "figure.png"):
            cli(f"plot_from_file -i results.pkl -o {name} --skip-timesteps")
    plt.close("all")
    assert ElementTree.parse("figure.svg").getroot().tag.endswith("svg") and plt.imread("figure.png").ndim == 3

    Path("mine.pkl").write_text("mine")
    for line in ("all_plots -a ext_dqn -e CartPole-v1 -f 'logs[1]' -o mine", "plot_from_file -i results -o mine.pkl"):
        assert "would be lost" in cli(line, fails=True) and Path("mine.pkl").read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plot_train -a rainbw -e CartPole-v1 -f logs", "Did you mean `rainbow`"),
        ("plot_train -a rainbow -e Cartpole-v1 -f logs", "Did you mean `CartPole-v1`"),
        ("all_plots -a rainbw -e CartPole-v1 -f logs --no-display", "Did you mean `rainbow`"),
        ("all_plots -a RAINBOW -e Cartpole-v1 -f logs --no-display", "Did you mean `CartPole-v1`"),
        ("all_plots -a rainbow", "required: -e/--env, -f/--exp-folders"),
        ("plot_from_file -i results --iqm", "without --rliable"),
        ("plot_from_file", "required: -i"),
    ],
)
def test_a_plot_of_runs_that_do_not_exist_is_refused(cli, tmp_path, line, message):
    pytest.importorskip("seaborn")
    (tmp_path / "logs/rainbow/CartPole-v1_1").mkdir(parents=True)
    assert message in cli(line, fails=True)
