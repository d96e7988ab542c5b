"""A file on the web is identified by its whole address, and downloaded for as long as bytes keep coming."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pretrain import UsageError
from pretrain.commands import parsed
from pretrain.config import urls
from pretrain.config.flags import DataFlags
from pretrain.config.levels import read_request
from pretrain.data.sources import open_corpora, open_validation_sources
from pretrain.storage import bucket, clients


class Echo(BaseHTTPRequestHandler):
    """A file's one line is its address. Under /slow, lines trickle in, and under /stalled they stop."""

    def do_HEAD(self):
        self.send_response(404 if "absent" in self.path else 200)
        self.send_header("ETag", "the same for all")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.headers["Accept-Encoding"] == "identity":  # the client only wants the size
            return
        for _ in range(30 if self.path == "/slow" else 1):
            self.wfile.write(f"{self.path} {self.headers.get('Authorization', '')}\n".encode())
            time.sleep(0.08 if self.path == "/slow" else 0)
        if self.path == "/stalled":
            self.rfile.read(1)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(urls, "_secrets", {})
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def read(dataset):
    return [list(corpus.train.documents()) for corpus in open_corpora(parsed(DataFlags, {"dataset": dataset}))]


def test_addresses_that_differ_in_their_query_are_different_files(web, tmp_path, log):
    flags = read_request({"dataset": f"{web}/a?id=hidden1", "validation_dataset": f"{web}/a?id=hidden2"}).flags()
    (corpus,), (held,) = open_corpora(flags), open_validation_sources(flags.validation_dataset, flags)
    assert (list(corpus.train.documents()), list(held.documents())) == (["/a?id=hidden1"], ["/a?id=hidden2"])
    assert flags.dataset != flags.validation_dataset
    written = [x.read_text() for x in tmp_path.rglob("*") if x.is_file() and x.name != "a"]
    assert "hidden" not in json.dumps([repr(flags), log, written, list(map(str, tmp_path.rglob("*")))])


def test_a_comma_ends_an_address_only_before_another_source(web, tmp_path):
    (local := tmp_path / "local.txt").write_text("local")
    addresses = ["/a?fields=b,c&sig=d/", "/b,c?e", "/plain", "/a?x=1::2"]
    assert read(",".join(web + x for x in addresses) + f",{local}") == [*([x] for x in addresses), ["local"]]
    assert read(f"{web}/plain,{tmp_path}/loca?.txt") == [["/plain"], ["local"]]


def test_each_address_keeps_its_own_login(web):
    first, second = (web.replace("://", f"://{login}@") for login in ("a:b", "c:d"))
    assert read(f"{first}/a,{second}/a,{web}/a") == [["/a Basic YTpi"], ["/a Basic Yzpk"], ["/a"]]
    urls.without_credentials("s3://a:b@bucket/data,s3://c:d@bucket/runs")
    assert [urls.credentials_of(f"s3://bucket/{x}/y")[0] for x in ("data", "runs")] == ["a:b", "c:d"]


def test_a_stored_address_is_never_fetched_without_its_query(web):
    stored, other = (urls.without_credentials(f"{web}/a?id={x}") for x in "12")
    assert read(stored) == [["/a?id=1"]]
    urls._secrets.clear()
    assert read(stored) == [["/a?id=1"]]
    with pytest.raises(UsageError, match="give the whole address again"):
        read(other)


@pytest.mark.parametrize(
    "address",
    [
        "{web}/absent?hidden",
        "{web}/absent?a=b c&d=hidden",
        "{web}/absent?a=b,hidden",
        "http://me:hidden word@127.0.0.1:port/a?hidden",
        "http:/127.0.0.1/a?hidden",
        "127.0.0.1:1/a?hidden",
        "me:hidden@127.0.0.1/a.txt",
        "s3://bucket/a?versionId=hidden",
    ],
)
def test_an_address_that_fails_is_not_shown_whole(web, log, address):
    with pytest.raises(UsageError) as caught:
        read(address.format(web=web))
    assert "hidden" not in str(caught.value) + "".join(log)


def test_a_broken_config_is_not_quoted(tmp_path):
    (tmp_path / "a.yaml").write_text(f"dataset: https://example.invalid/{'a' * 99}?hidden: [")
    with pytest.raises(UsageError, match=r"not valid JSON or YAML: .* line 1") as caught:
        read_request({"config": tmp_path / "a.yaml"})
    assert "hidden" not in str(caught.value)


@pytest.mark.full
def test_only_silence_times_out(web, monkeypatch):
    import aiohttp.client

    # The slow file takes longer than each of these limits.
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=1))
    monkeypatch.setattr(bucket, "_SECONDS_A_CALL", 1)
    monkeypatch.setattr(clients, "_SILENT_SECONDS", 1)
    assert read(f"{web}/slow") == [["/slow"] * 30]
    with pytest.raises(UsageError, match="no answer in time"):
        read(f"{web}/stalled")
