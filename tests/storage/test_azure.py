"""Data is read from Azurite, Microsoft's emulator of Azure Storage: `npm install -g azurite`."""

import base64
import os
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import fsspec
import pytest

from pretrain import UsageError
from pretrain.config import urls
from pretrain.config.flags import ReadingFlags
from pretrain.data.sources import open_corpora
from pretrain.storage import clients

pytestmark = [pytest.mark.full, pytest.mark.skipif(not shutil.which("azurite-blob"), reason="needs Azurite")]

ACCOUNT, KEY = "madeup", base64.b64encode(b"made up").decode()


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    pytest.importorskip("adlfs")
    options = "--blobHost 127.0.0.1 --blobPort 0 --inMemoryPersistence --disableTelemetry --skipApiVersionCheck -s"
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    command = ["azurite-blob", *options.split()]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as azurite:
        try:
            address = next(found[1] for line in azurite.stdout if (found := re.search(r"listens on (\S+)", line)))
            monkeypatch.setattr(urls, "_secrets", {})
            yield f"{address}/{ACCOUNT}"
        finally:
            azurite.kill()


def read(dataset):
    (corpus,) = open_corpora(ReadingFlags(dataset=dataset))
    return list(corpus.train.documents())


def test_a_file_a_folder_and_a_glob_are_read(endpoint, monkeypatch):
    from azure.storage.blob import BlobServiceClient

    connection = f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    box = BlobServiceClient.from_connection_string(connection).create_container("box")
    for name in ("corpus/a.txt", "corpus/b.txt", "corpus2/c.txt"):
        box.upload_blob(name, name)
    assert read("az://box/corpus/a.txt") == read("abfs://box/corpus/a.*") == ["corpus/a.txt"]
    assert read("az://box/corpus") == ["corpus/a.txt", "corpus/b.txt"]
    box.upload_blob("corpus/a.txt", "corpus/A.txt", overwrite=True)
    assert read("az://box/corpus/a.txt") == ["corpus/A.txt"]
    with pytest.raises(UsageError, match="does not exist"):
        read("az://box/corpus/absent.txt")


def test_a_shared_access_signature_is_used(endpoint, monkeypatch):
    from azure.storage.blob import BlobServiceClient, generate_blob_sas

    service = BlobServiceClient(endpoint, {"account_name": ACCOUNT, "account_key": KEY})
    service.create_container("box").upload_blob("a.txt", "signed")
    expiry = datetime.now(UTC) + timedelta(hours=1)
    signature = generate_blob_sas(ACCOUNT, "box", "a.txt", account_key=KEY, permission="r", expiry=expiry)
    assert read(f"{endpoint}/box/a.txt?{signature}") == ["signed"]
    monkeypatch.setitem(fsspec.config.conf, "az", {"account_name": ACCOUNT, "account_host": "127.0.0.1"})
    monkeypatch.setitem(fsspec.config.conf, "abfs", fsspec.config.conf["az"])
    store, path = clients.connect(urls.without_credentials(f"az://box/a?{signature}"))
    assert (store.sas_token.removeprefix("?"), path) == (signature, "box/a")
