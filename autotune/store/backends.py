"""Places that hold a shared cache: an HTTP server, an object store, or a folder. They only move bytes."""

import base64
import os
import time
import urllib.error
import urllib.request
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import SplitResult, unquote

from autotune.errors import AutotuneError
from autotune.sizes import GIB, MIB

MAX_ENTRY = 2 * GIB
TIMEOUT = 3.0
"""Seconds of silence after which a store counts as down."""
_UPLOAD_TIMEOUT = 60.0
"""An object store says nothing until it has stored a whole part. A read comes first, and finds one that is down."""
_SLOWEST_BYTES_PER_SECOND = 64 * 1024

_CREDENTIALS = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY"),
}


class Backend(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def has(self, key: str) -> bool: ...

    def put(self, key: str, data: bytes) -> None: ...


class Http:
    def __init__(self, url: SplitResult) -> None:
        self._url = url._replace(netloc=url.netloc.rpartition("@")[2], fragment="")
        token = os.environ.get("AUTOTUNE_CACHE_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise AutotuneError("AUTOTUNE_CACHE_TOKEN holds a character that a header cannot; use printable ASCII.")
        login = base64.b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode()
        self._authorization = f"Bearer {token}" if token else f"Basic {login}" if url.username else None

    def _send(self, method: str, key: str, data: bytes | None = None) -> bytes | None:
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{key}").geturl()
        # In pieces, since the time-out applies to the whole of each write.
        pieces: Any = data and (memoryview(data)[at : at + MIB // 8] for at in range(0, len(data), MIB // 8))
        headers = {"Content-Length": str(len(data)), "Content-Type": "application/octet-stream"} if data else {}
        request = urllib.request.Request(url, pieces or None, headers, method=method)
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
                body, start = bytearray(), time.monotonic()
                while piece := response.read1(MIB):
                    body += piece
                    if (
                        len(body) > MAX_ENTRY
                        or time.monotonic() - start > TIMEOUT + len(body) / _SLOWEST_BYTES_PER_SECOND
                    ):
                        raise OSError("its answer is too large or too slow")
                return bytes(body)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code == 404 and method != "PUT":
                return None
            advice = ": check AUTOTUNE_CACHE_TOKEN" if error.code in (401, 403) else ""
            raise OSError(f"it answers {method} with status {error.code}{advice}") from None

    def get(self, key: str) -> bytes | None:
        return self._send("GET", key)

    def has(self, key: str) -> bool:
        return self._send("HEAD", key) is not None

    def put(self, key: str, data: bytes) -> None:
        self._send("PUT", key, data)


def _require_credentials(scheme: str) -> None:
    """Given none, the client asks the cloud's metadata address, which nobody should find us doing unasked."""
    login = scheme == "gs" and (Path.home() / ".config/gcloud/application_default_credentials.json").exists()
    if not (
        login or os.environ.get("AUTOTUNE_CLOUD_METADATA") == "1" or any(map(os.environ.get, _CREDENTIALS[scheme]))
    ):
        raise AutotuneError(
            f"The {scheme}:// cache has no credentials; set {_CREDENTIALS[scheme][0]}, "
            "or AUTOTUNE_CLOUD_METADATA=1 to use this cloud machine's own identity."
        )


class ObjectStore:
    def __init__(self, url: SplitResult) -> None:
        self._url = url
        self._opened: dict[float, Any] = {}
        if url.scheme != "file":
            _require_credentials(url.scheme)
        elif url.netloc not in ("", "localhost"):
            raise AutotuneError("A file:// cache needs an absolute path, with three slashes: file:///mnt/cache.")

    def _store(self, silence: float = TIMEOUT) -> Any:
        from obstore import store

        if self._url.scheme == "file":
            return store.LocalStore(urllib.request.url2pathname(self._url.path), mkdir=True)
        if silence not in self._opened:
            waits = {"connect_timeout": TIMEOUT, "read_timeout": silence, "timeout": 600}
            client: Any = {name: timedelta(seconds=seconds) for name, seconds in waits.items()} | {"allow_http": True}
            retries: Any = {"max_retries": 0}
            self._opened[silence] = store.from_url(self._url.geturl(), client_options=client, retry_config=retries)
        return self._opened[silence]

    def get(self, key: str) -> bytes | None:
        try:
            found = self._store().get(key)
        except FileNotFoundError:
            return None
        return bytes(found.bytes()) if found.meta["size"] <= MAX_ENTRY else None

    def has(self, key: str) -> bool:
        try:
            return bool(self._store().head(key))
        except FileNotFoundError:
            return False

    def put(self, key: str, data: bytes) -> None:
        self._store(_UPLOAD_TIMEOUT).put(key, data)


def open_backend(url: SplitResult) -> Backend:
    if url.scheme in ("http", "https") and url.hostname:
        return Http(url)
    if url.scheme in ("s3", "gs", "file"):
        return ObjectStore(url)
    raise AutotuneError("The remote cache must be a URL that starts with http://, https://, s3://, gs:// or file:///.")
