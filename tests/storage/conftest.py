import uuid

import pytest

from pretrain.run.stores import uploader
from tests import s3


@pytest.fixture(scope="module")
def s3_server():
    """A run has more than 20 files, so its listing has several pages."""
    with s3.serving(page=20) as server:
        yield server


@pytest.fixture(autouse=True)
def server(s3_server, tmp_path, monkeypatch):
    """Every test here has the server's environment, and a cache of its own."""
    monkeypatch.setenv("PRETRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(uploader, "_FIRST_RETRY_SECONDS", 0.02)
    yield s3_server
    s3_server.admits = lambda request: True
    s3_server.on_condition = None
    s3_server.requests.clear()
    s3_server.received.clear()


@pytest.fixture
def url():
    return f"s3://bucket/{uuid.uuid4().hex[:8]}"
