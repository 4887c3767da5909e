"""A stand-in for Ray, so that most distributed tests need no processes."""

import pickle
from functools import partial
from types import SimpleNamespace

import cloudpickle
import pytest

from sb3_ext.distributed import cluster


@pytest.fixture
def in_process(monkeypatch):
    """Ray's few calls, run in turn in this process, since a real worker takes seconds to start. Gives the workers."""
    ray, created = pytest.importorskip("ray"), []

    def sent(value):
        return pickle.loads(cloudpickle.dumps(value))

    def actor(cls, arguments):
        created.append(worker := cls(*sent(arguments)))
        return SimpleNamespace(
            serve=SimpleNamespace(remote=lambda *request: partial(worker.serve, *sent(request))),
            close=SimpleNamespace(remote=worker.close),
        )

    stand_in = SimpleNamespace(
        exceptions=ray.exceptions,
        is_initialized=lambda: True,
        put=lambda value: value,
        remote=lambda cls: SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda *args: actor(cls, args))),
        wait=lambda requests, **_: (requests[:1], requests[1:]),
        get=lambda request: sent(request()),
        kill=lambda actor: None,
    )
    monkeypatch.setattr(cluster, "import_ray", lambda: stand_in)
    return created
