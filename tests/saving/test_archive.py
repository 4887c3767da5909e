"""Writing a file safely, and reading one within limits."""

import errno
import io
import os
import pickle
import signal
import threading
import time
import zipfile

import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext import DQN, load
from tests.helpers import Noise, small, weights


class Pickled(ReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.rule = lambda: None


MODELS = {
    "ours": lambda: small(DQN),
    "ours with a pickled buffer": lambda: small(DQN, replay_buffer_class=Pickled),
    "stock": lambda: sb3.DQN("MlpPolicy", Noise(), buffer_size=10, device="cpu"),
}


@pytest.mark.parametrize("first", MODELS)
@pytest.mark.parametrize("second", list(MODELS)[:2])
@pytest.mark.parametrize("saves", [("save", "save_replay_buffer"), ("save_replay_buffer", "save")])
def test_a_model_and_a_buffer_never_replace_each_other(tmp_path, first, second, saves):
    path, model = tmp_path / "dqn_lr0.001", MODELS[second]()
    getattr(MODELS[first](), saves[0])(path)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match=r"dqn_lr0\.001 holds"):
        getattr(model, saves[1])(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    getattr(model, saves[0])(path)  # Its own kind replaces it.


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", b"notes"])
def test_any_other_file_is_replaced(tmp_path, content):
    (path := tmp_path / "model.zip").write_bytes(content)
    small(DQN).save(path)
    assert type(load(path)) is DQN


@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
def test_ctrl_c_lets_the_save_finish(tmp_path, monkeypatch, method):
    model, path, write = small(DQN).learn(5), tmp_path / "saved.file", zipfile._ZipWriteFile.write
    monkeypatch.setattr(
        zipfile._ZipWriteFile, "write", lambda *args: signal.raise_signal(signal.SIGINT) or write(*args)
    )
    with pytest.raises(KeyboardInterrupt) as caught:
        getattr(model, method)(path)
    assert caught.value.__context__ is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert list(tmp_path.iterdir()) == [path] and zipfile.ZipFile(path).testzip() is None


def test_another_thread_can_save(tmp_path):
    thread = threading.Thread(target=small(DQN).save, args=[tmp_path / "model"])
    thread.start()
    thread.join()
    assert type(load(tmp_path / "model")) is DQN


def test_a_file_that_cannot_be_replaced_leaves_both(tmp_path, monkeypatch):
    """A stand-in for Windows, where `os.replace` fails while the target is open."""

    def replace(source, target):
        raise PermissionError(errno.EACCES, "Access is denied")

    old, new = small(DQN, seed=1), small(DQN, seed=2)
    old.save(tmp_path / "model")
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(PermissionError, match=r"model\.zip \(Access is denied\)") as caught:
        new.save(tmp_path / "model")
    assert (weights(load(str(caught.value).partition("kept as ")[2])) == weights(new)).all()
    assert (weights(load(tmp_path / "model")) == weights(old)).all()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def repacked(model, path, **changes):
    model.save(path)
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    path.write_bytes(zipped({**members, **changes}))
    return path


LISTS = b'{"notes": [' + b"[]," * 10**7 + b"[]]}"
INDEX = b"\x80\x02" + pickle.EMPTY_LIST * 8 * 10**6 + pickle.STOP


@pytest.mark.parametrize(
    "change",
    [{"data": LISTS}, {"_sb3_ext": LISTS}, {"policy.pth": INDEX}, {"policy.pth": zipped({"a/data.pkl": INDEX})}],
    ids=["data", "header", "old index", "index"],
)
def test_a_small_file_with_much_to_parse_is_refused_quickly(tmp_path, change):
    path = repacked(small(DQN), tmp_path / "crafted.zip", **change)
    start = time.process_time()
    with pytest.raises(ValueError, match=r"crafted\.zip.*(more text to parse|pickle exhausted)"):
        load(path)
    assert path.stat().st_size < 70_000 and time.process_time() - start < 2


def test_much_text_in_a_file_as_saved_and_a_file_packed_again_both_open(tmp_path):
    model = small(DQN)
    assert (weights(load(repacked(model, tmp_path / "a.zip"))) == weights(model)).all()
    model.notes = "x" * 2**24
    model.save(tmp_path / "b")
    assert load(tmp_path / "b").notes == model.notes
