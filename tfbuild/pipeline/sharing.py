"""Moves wheels between caches, and builds a team's matrix."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from tfbuild import events, files, paths
from tfbuild.cache import locations, store
from tfbuild.cache.blob_store import file_key
from tfbuild.cache.store import Entry, Missing, Store
from tfbuild.errors import UsageError
from tfbuild.plan.model import Request
from tfbuild.settings import Matrix


def entries(cache: Store) -> tuple[Entry, ...]:
    listing = cache.listing()
    for message in listing.damaged:
        events.warn(f"{cache.location}: {message}")
    return listing.wheels


def named(cache: Store, filename: str) -> Entry:
    return among(cache, entries(cache), filename)


def among(cache: Store, listed: Sequence[Entry], filename: str) -> Entry:
    """Finds a wheel by its name among the entries that a cache has listed."""
    for entry in listed:
        if entry.filename == Path(filename).name:
            return entry
    raise Missing(
        f"{cache.location} holds no {Path(filename).name}.", "`tfbuild cache list` shows what it holds."
    )


def push(cache: Store, wheel: Path) -> tuple[Entry, bool]:
    """The entry, and whether it is new there. Its measurements go with it."""
    with events.task(f"Pushing {wheel.name}"):
        entry = store.describe(wheel)
        is_new = cache.push(wheel, entry)
    for own in locations.local().listing().wheels:
        if own.sha256 == entry.sha256 and own.speedups:
            cache.record(entry.filename, own.speedups)
    return entry, is_new


def local_path(entry: Entry) -> Path:
    return paths.area("wheels") / file_key(entry)


def pull(cache: Store, entry: Entry, folder: Path | None = None) -> Path:
    """Into a folder, or else into the local cache."""
    downloaded = store.fetch(cache, entry, folder)
    if folder:
        return downloaded
    with files.locked(downloaded, entry.filename):
        if downloaded.exists():  # Unless another pull has just moved it.
            locations.local().push(downloaded, entry)
            downloaded.unlink()
    return local_path(entry)


def _suited(base: Request, table: Matrix) -> Request:
    """Drops the shared settings that a table's kind of wheel does not take."""
    is_for_bazel = table.quick is False or table.cuda or table.cuda_arch or table.package == "lite"
    if table.quick or (base.quick and not is_for_bazel):
        return base.as_quick()
    if is_for_bazel:
        base = replace(base, quick=False, against=None)
    return base.without_cuda() if table.cuda is False or table.package == "lite" else base


def matrix_requests(base: Request, tables: Sequence[Matrix]) -> Iterator[Request]:
    """What a table leaves out comes from the other settings and the flags."""
    if not tables:
        raise UsageError(
            "--all needs a matrix, and the settings have none.", "Add a [[matrix]] table to tfbuild.toml."
        )
    for table in tables:
        shared = {
            key: value
            for key in ("package", "quick", "cuda", "cuda_arch")
            if (value := getattr(table, key)) is not None
        }
        targets: list[tuple[str, ...]] = [(name,) for name in table.target] or [base.targets]
        for tf, python, target in itertools.product(
            table.tf or [base.tf], table.python or [base.python], targets
        ):
            yield replace(_suited(base, table), tf=tf, python=python, targets=target, **shared)
