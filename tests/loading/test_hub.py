"""Uploads and downloads by the real huggingface_hub, against a stand-in for the Hub on loopback."""

import base64
import hashlib
import io
import json
import pickle
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ext
from sb3_ext.cli import main, outputs
from sb3_ext.loading import hub
from tests.cli.test_verbs import LeavesAMark

constants = pytest.importorskip("huggingface_hub.constants")

SMALL = {"buffer_size": 100, "policy_kwargs": {"net_arch": [8]}, "device": "cpu", "seed": 0}
TOKEN = "stand-in"
PUSH = ["push", "agent.zip", "me/agent", "--env", "CartPole-v1", "--episodes", "2"]


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """As much of the Hub's API as the client uses. Like the Hub, it takes zip files through Git LFS."""

    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_GET(self):
        path, server = urlsplit(self.path).path, self.server
        parts = re.match(r"/(?:api/models/)?([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path).groups()
        repo, action, revision, name = map(unquote, parts)
        files = server.repos.get(repo if revision in ("", "main") else f"{repo}@{revision}")
        commit = digest(b"".join((files or {}).values()))
        if files is None:
            self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        elif action == "tree":
            self.reply([{"type": "file", "path": n, "size": len(c), "oid": digest(c)} for n, c in files.items()])
        elif action != "resolve":
            self.reply({"id": repo, "private": repo in server.private})
        elif name in files:
            server.fetched.add(name)
            self.reply(files[name], ETag=digest(files[name]), X_Repo_Commit=commit)
        else:
            self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({})

    def do_POST(self):
        path, server = urlsplit(self.path).path, self.server
        request, *more = map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines())
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid username or password."}, 401)
        elif path == "/api/repos/create":
            repo = f"{request['organization']}/{request['name']}"
            if repo not in server.repos and (request.get("private") or request.get("visibility") == "private"):
                server.private.add(repo)
            status = 409 if repo in server.repos else 200
            server.repos.setdefault(repo, {})
            self.reply({"url": f"{server.url}/{repo}"}, status)
        elif "/preupload/" in path:
            modes = {file["path"]: "lfs" if file["path"].endswith(".zip") else "regular" for file in request["files"]}
            self.reply({"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]})
        elif path.endswith("/objects/batch"):
            uploads = [
                {**item, "actions": {"upload": {"href": f"{server.url}/blobs/{item['oid']}"}}}
                for item in request["objects"]
            ]
            self.reply({"objects": uploads})
        elif "/commit/" in path:
            repo = "/".join(path.split("/")[3:5])
            for kind, file in ((line["key"], line["value"]) for line in more):
                server.repos[repo].pop(file["path"], None)
                if kind != "deletedFile":
                    content = server.blobs[file["oid"]] if kind == "lfsFile" else base64.b64decode(file["content"])
                    server.repos[repo][file["path"]] = content
            self.reply({"commitUrl": f"{server.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply({})


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.repos, server.blobs, server.private, server.fetched = {}, {}, set(), set()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value, raising=False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.chdir(tmp_path)
    look_up = socket.getaddrinfo

    def only_the_stand_in(host, port, *args, **keywords):
        assert (host, port) == server.server_address
        return look_up(host, port, *args, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def saved(model):
    model.save(file := io.BytesIO())
    return file.getvalue()


def test_a_pushed_model_comes_back_by_its_cards_program(server, capsys):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    sb3_ext.C51("MlpPolicy", env, **SMALL).learn(20).save("agent")
    assert main(PUSH) == 0
    files = server.repos["me/agent"]
    assert set(files) == {"model.zip", "vec_normalize.json", "config.json", "results.json", "README.md", outputs.LEDGER}
    assert server.private == {"me/agent"} and f"{server.url}/me/agent" in capsys.readouterr().out

    card, variables = files["README.md"].decode(), {}
    assert "pip install '.[hub]'" in card
    exec(re.search("```python\n(.*?)```", card, re.S)[1], variables)
    assert server.fetched == {"model.zip"}
    assert variables["mean"] == json.loads(files["results.json"])["mean_reward"]
    assert np.array_equal(variables["model"].get_env().obs_rms.mean, env.obs_rms.mean)

    sb3_ext.IQN("MlpPolicy", "CartPole-v1", **SMALL).save("agent")
    assert main(PUSH) == 0
    assert "vec_normalize.json" not in files
    assert main(["info", "hf://me/agent"]) == 0 and "IQN" in capsys.readouterr().out


def test_a_push_that_cannot_be_done_as_asked_uploads_nothing(server, monkeypatch, capsys):
    sb3_ext.C51("MlpPolicy", "CartPole-v1", **SMALL).save("agent")
    server.repos["me/agent"] = {}
    assert main(PUSH) == 1 and "is public" in capsys.readouterr().err
    monkeypatch.setenv("HF_TOKEN", "another")
    assert main([*PUSH, "--public"]) == 1 and "Could not upload to me/agent" in capsys.readouterr().err
    assert server.repos == {"me/agent": {}} and not server.blobs


@pytest.mark.filterwarnings("ignore:Could not recover")
@pytest.mark.parametrize("repo", ["sb3/dqn-CartPole-v1", "someone/renamed"])
def test_the_zoos_repositories_load(server, repo):
    stock = sb3.DQN("MlpPolicy", "CartPole-v1", **SMALL)
    server.repos[repo] = {"args.yml": b"", "train_eval_metrics.zip": b"", "dqn-CartPole-v1.zip": saved(stock)}
    model = sb3_ext.load(f"hf://{repo}", env="CartPole-v1")
    assert np.array_equal(model.policy.parameters_to_vector(), stock.policy.parameters_to_vector())
    assert server.fetched == {"dqn-CartPole-v1.zip"}


@pytest.mark.filterwarnings("ignore:Could not")
@pytest.mark.parametrize("cls", [sb3.DQN, sb3.A2C])
@pytest.mark.parametrize("source", ["hf://sb3/agent", "hf://sb3/agent/agent.zip"])
def test_the_zoos_statistics_come_with_the_model(server, monkeypatch, cls, source):
    env = VecNormalize(make_vec_env("CartPole-v1", 2), clip_obs=2)
    stock = cls("MlpPolicy", env, **(SMALL if cls is sb3.DQN else {"device": "cpu"})).learn(40)
    server.repos["sb3/agent"] = {"agent.zip": saved(stock), "vec_normalize.pkl": pickle.dumps(env)}
    raw = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        model = sb3_ext.load(source, env="CartPole-v1")
        assert np.array_equal(model.get_env().normalize_obs(raw), env.normalize_obs(raw))


def test_statistics_that_cannot_be_had_stop_the_load(server, monkeypatch):
    files = server.repos["sb3/agent"] = {"agent.zip": saved(sb3.DQN("MlpPolicy", "CartPole-v1", **SMALL))}
    files["vec_normalize.pkl"] = pickle.dumps(LeavesAMark())
    with pytest.raises(ValueError, match=r"vec_normalize\.pkl"):
        sb3_ext.load("hf://sb3/agent", env="CartPole-v1")
    assert not Path("mark").exists()
    next(Path("cache").rglob("vec_normalize.pkl")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"vec_normalize\.pkl"):
        sb3_ext.load("hf://sb3/agent/agent.zip", env="CartPole-v1")


def test_a_push_is_public_only_when_told_and_replaces_only_its_own(server, capsys):
    sb3_ext.C51("MlpPolicy", "CartPole-v1", **SMALL).save("agent")
    assert main([*PUSH, "--public"]) == 0 and not server.private
    files = server.repos["me/agent"]
    files.update({"README.md": b"edited", "notes.txt": b"mine"})
    assert main([*PUSH, "--public"]) == 1 and "README.md" in capsys.readouterr().err
    assert files["README.md"] == b"edited"
    assert main([*PUSH, "--public", "--overwrite"]) == 0
    assert b"# C51" in files["README.md"] and files["notes.txt"] == b"mine"
    server.private.add("me/agent")
    assert main([*PUSH, "--public"]) == 1 and "is private" in capsys.readouterr().err


def test_a_file_or_a_revision_can_be_named(server):
    server.repos.update({"me/two": {"a.zip": b"a", "old/b.zip": b"b"}, "me/two@v1": {"model.zip": b"v1"}})
    server.repos["me/two@refs/pr/3"] = {"x.zip": b"pr"}
    sources = {"hf://me/two/old/b.zip": b"b", "hf://me/two@v1": b"v1", "hf://models/me/two@v1/": b"v1"}
    for source, content in {**sources, "hf://me/two@refs/pr/3/x.zip": b"pr", "hf://me/two@refs/pr/3": b"pr"}.items():
        with open(hub.download(source), "rb") as file:
            assert file.read() == content


def test_a_repository_to_push_to_can_be_written_in_full():
    assert {hub.repo_id(text) for text in ("me/two", "hf://me/two", "hf://models/me/two")} == {"me/two"}


def test_offline_the_earlier_download_is_used(server, monkeypatch):
    server.repos["me/agent"] = {"model.zip": b"weights"}
    path = hub.download("hf://me/agent")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="downloaded earlier"):
        assert hub.download("hf://me/agent") == path


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("hf://agent", ValueError, "hf://owner/repo"),
        ("hf://datasets/me/two", ValueError, "names a dataset"),
        ("hf://me/absent", OSError, "Could not open hf://me/absent"),
        ("hf://me/empty", FileNotFoundError, "holds no model"),
        ("hf://me/two", ValueError, "Name one: hf://me/two/a.zip"),
        ("hf://me/two/c.zip", OSError, "Could not download hf://me/two/c.zip"),
    ],
)
def test_errors_name_the_source(server, source, error, message):
    server.repos.update({"me/empty": {"README.md": b""}, "me/two": {"a.zip": b"a", "b.zip": b"b"}})
    with pytest.raises(error, match=message):
        sb3_ext.load(source)
