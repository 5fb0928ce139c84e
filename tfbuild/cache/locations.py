"""From `--cache LOCATION` to a store."""

import os
from urllib.parse import unquote, urlsplit

from tfbuild import paths, text
from tfbuild.cache.blob_store import BlobStore
from tfbuild.cache.folder import FolderBlobs
from tfbuild.cache.store import Store
from tfbuild.errors import UsageError


def local() -> BlobStore:
    return BlobStore(FolderBlobs(paths.area("wheels")))


def _check_url(location: str) -> None:
    try:
        _ = urlsplit(location).port
    except ValueError:  # Its words may quote a password.
        raise UsageError(
            f"The cache {text.redact(location)} has a malformed host or port.",
            "Write it like https://HOST:PORT/PATH.",
        ) from None


def open_store(location: str | None) -> Store:
    if location is None:
        return local()
    scheme = location.partition("://")[0].lower() if "://" in location else None
    if scheme:
        _check_url(location)
    if scheme in ("http", "https"):
        from tfbuild.cache.http import HttpStore

        return HttpStore(location, os.environ.get("TFBUILD_TOKEN"))
    if scheme == "s3":
        from tfbuild.cache.s3 import S3Blobs

        return BlobStore(S3Blobs(location))
    if scheme == "file":
        location = unquote(urlsplit(location).path)
    elif scheme:
        raise UsageError(
            f"{text.redact(location)} is not a cache location.", "Give a folder, http(s):// or s3://."
        )
    return BlobStore(FolderBlobs(paths.expanded(location).absolute()))
