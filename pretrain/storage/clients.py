"""Each kind of store's fsspec client is set up here, and its quirks are evened out."""

import asyncio
import os
from typing import Any
from urllib.parse import unquote

from pretrain.config import urls

EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_SILENT_SECONDS = 60.0


def connect(url: str) -> tuple[Any, str]:
    """Return a URL's client, which has the credentials that the URL was given with, and its path there."""
    import fsspec

    scheme, _, rest = url.partition("://")
    login, query = urls.credentials_of(url)
    address = f"{scheme}://{login and f'{login}@'}{rest}"
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if scheme in ("http", "https"):
        import aiohttp

        # aiohttp's default ends any request after five minutes.
        options["client_kwargs"] = fsspec.config.conf.get(scheme, {}).get("client_kwargs", {}) | {
            "timeout": aiohttp.ClientTimeout(total=None)
        }
        return fsspec.filesystem(scheme, **options), address.partition("#")[0] + query
    if EXTRAS.get(scheme) == "azure" and "sig=" in query:
        options["sas_token"] = query.removeprefix("?")
    elif query:
        raise ValueError("only a web address or Azure's shared access signature may have a query")
    if EXTRAS.get(scheme) == "s3":
        # botocore's own five attempts, within each of s3fs's five, would hide an outage for minutes.
        configured = fsspec.config.conf.get(scheme, {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"total_max_attempts": 3, "mode": "standard"}} | configured
        if login:
            options["key"], _, options["secret"] = map(unquote, login.partition(":"))
        address = url
    store, root = fsspec.url_to_fs(address, **options)
    return store, root.rstrip("/")


def find(store: Any, path: str, **options: Any) -> dict[str, Any]:
    """Describe each file at or under `path`. For a single file, adlfs gives only its name."""
    found = store.find(path, detail=True, **options)
    return found if isinstance(found, dict) else {name: store.info(name, **options) for name in found}


def get_file(store: Any, source: str, target: str) -> None:
    """Download a file for as long as it takes. Only silence times out."""
    from fsspec.asyn import sync

    # Azure's client reports only whole blocks, and has a timeout on silence of its own.
    if not store.async_impl or "abfs" in store.protocol:
        store.get_file(source, target)
    else:
        sync(store.loop, _get_until_silent, store, source, target)


async def _get_until_silent(store: Any, source: str, target: str) -> None:
    from fsspec.callbacks import Callback

    callback, before = Callback(), (0, 0)
    task = asyncio.ensure_future(store._get_file(source, target, callback=callback))
    while not (await asyncio.wait([task], timeout=_SILENT_SECONDS))[0]:
        progress = callback.value, os.path.getsize(target) if os.path.exists(target) else 0
        if progress == before:
            task.cancel()
            await asyncio.wait([task])
            raise TimeoutError
        before = progress
    task.result()
