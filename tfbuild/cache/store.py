"""What a cache holds, and what every store does."""

import hashlib
import re
import time
from pathlib import Path
from typing import Annotated, Protocol

from msgspec import Meta
from packaging.utils import canonicalize_name

from tfbuild import download, files, paths
from tfbuild.errors import CacheError, DownloadError, InputError
from tfbuild.records import SCHEMA, Record
from tfbuild.wheels import archive, identify
from tfbuild.wheels.manifest import Manifest

FILENAME = r"[A-Za-z0-9][A-Za-z0-9_.+!-]{0,200}\.whl"
Filename = Annotated[str, Meta(pattern=rf"^{FILENAME}\Z")]
Time = Annotated[float, Meta(ge=0, lt=253_402_300_800)]  # Seconds from 1970, up to the year 9999.
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Speedup(Record, frozen=True):
    workload: str
    mode: str
    ratio: float
    interval: tuple[float, float]
    cpu: str


class Entry(Record, frozen=True):
    """Never changes once stored. `yanked` and `speedups` are kept beside it and added when it is listed."""

    filename: Filename
    sha256: Sha256
    size: int
    created: Time
    manifest: Manifest
    metadata_sha256: Sha256
    yanked: str | None = None
    speedups: tuple[Speedup, ...] = ()
    schema: int = SCHEMA


class Listing(Record, frozen=True):
    wheels: tuple[Entry, ...]
    damaged: tuple[str, ...] = ()
    schema: int = SCHEMA


class Conflict(CacheError):
    pass


class Missing(CacheError):
    pass


class Store(Protocol):
    location: str  # Safe to show.

    def listing(self) -> Listing:
        """Raises CacheError where the store cannot be reached: that is not the same as an empty one."""

    def push(self, wheel: Path, entry: Entry) -> bool:
        """False where the same wheel was there. Raises Conflict for other bytes under its name."""

    def opener(self, entry: Entry) -> download.Opener: ...

    def url(self, entry: Entry) -> str:
        """Where an installer can fetch the wheel, for as long as it is stored."""

    def remove(self, filename: str) -> None: ...

    def yank(self, filename: str, reason: str | None) -> None:
        """None takes a yank back."""

    def record(self, filename: str, speedups: tuple[Speedup, ...]) -> None: ...


def core_metadata(wheel: Path) -> bytes:
    with archive.opened(wheel) as zipped:
        return archive.read_info(zipped, "METADATA") or b""


def manifest_of(wheel: Path) -> Manifest:
    manifest = archive.read_manifest(wheel)
    if manifest is None:
        raise InputError(
            f"{wheel.name} has no tfbuild manifest, so nobody could tell which machines it runs on.",
            "The cache takes wheels made by `tfbuild wheel`.",
        )
    return manifest


def describe(wheel: Path, *, check_files: bool = True) -> Entry:
    """The entry for a wheel whose name, manifest and files agree. Nothing in the wheel is run."""
    manifest = manifest_of(wheel)
    name, version, tags = archive.name_parts(wheel.name)
    stated = (name, version, identify.python_of(tags), *identify.platform_needs(tags[0][2]))
    meant = (
        canonicalize_name(manifest.name),
        manifest.version,
        manifest.python,
        manifest.arch,
        manifest.glibc,
    )
    if (
        stated != meant
        or version.partition("+")[0] != manifest.tensorflow
        or not re.fullmatch(FILENAME, wheel.name)
    ):
        raise InputError(
            f"The name {wheel.name} does not agree with its manifest.", "Give it its original name."
        )
    if check_files:
        with archive.opened(wheel) as zipped:
            if faults := archive.record_faults(zipped):
                raise InputError(f"{wheel.name} is damaged: {faults[0]}.", "Build it again.")
    metadata_sha256 = hashlib.sha256(core_metadata(wheel)).hexdigest()
    return Entry(
        wheel.name,
        files.sha256(wheel),
        wheel.stat().st_size,
        round(time.time(), 3),
        manifest,
        metadata_sha256,
    )


def fetch(store: Store, entry: Entry, folder: Path | None = None) -> Path:
    """A checked copy on this machine."""
    destination = (folder or paths.area("downloads")) / entry.filename
    try:
        download.fetch(
            store.opener(entry), destination, f"{entry.filename} in {store.location}", entry.sha256
        )
    except DownloadError as error:
        raise CacheError(
            error.message, "Try again; if the entry is damaged, yank it or push the wheel again."
        ) from None
    return destination


def matches(opener: download.Opener, sha256: str) -> bool:
    digest = hashlib.sha256()
    for chunk in opener(0)[2]:
        digest.update(chunk)
    return digest.hexdigest() == sha256
