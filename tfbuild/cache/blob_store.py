"""A store on anything that keeps named blobs: a folder, or S3.

files/SHA256/NAME.whl            the wheel
files/SHA256/NAME.whl.metadata   its METADATA, for the package index
entries/NAME.whl.json            written last and only once, so an entry appears whole or not at all
add-ons/NAME.whl.json            the entry of a full wheel's add-on, apart, as tfbuild 0.1 would install it beside stock
yanked/NAME.whl.json             the reason
speedups/NAME.whl.json           the last measurements
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from msgspec.structs import replace

from tfbuild import download, records
from tfbuild.cache import store
from tfbuild.cache.store import Conflict, Entry, Listing, Missing, Speedup
from tfbuild.errors import InputError
from tfbuild.records import SCHEMA, Record

T = TypeVar("T")
_ENTRY_PREFIXES = ("entries", "add-ons")


class Blobs(Protocol):
    location: str

    def read_all(self, prefix: str) -> dict[str, bytes]:
        """Every small blob directly under a prefix, by its name there."""

    def read(self, key: str) -> bytes | None: ...

    def opener(self, key: str) -> download.Opener: ...

    def url(self, key: str) -> str: ...

    def write(self, key: str, content: bytes | Path) -> None:
        """Whole or not at all."""

    def create(self, key: str, content: bytes) -> bool:
        """Like `write`, but False where the key is taken."""

    def delete(self, key: str) -> None: ...


class _Yank(Record, frozen=True):
    reason: str
    schema: int = SCHEMA


class _Speedups(Record, frozen=True):
    speedups: tuple[Speedup, ...]
    schema: int = SCHEMA


def file_key(entry: Entry) -> str:
    return f"files/{entry.sha256}/{entry.filename}"


class BlobStore:
    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        self.location = blobs.location

    def _decoded(
        self, prefix: str, kind: type[T], on_damage: Callable[[str, str], object]
    ) -> Iterator[tuple[str, T]]:
        for name, content in self.blobs.read_all(prefix).items():
            try:
                yield name.removesuffix(".json"), records.from_json(content, kind, f"{prefix}/{name}")
            except InputError as error:
                on_damage(name.removesuffix(".json"), error.message)

    def listing(self) -> Listing:
        damaged: list[str] = []
        yanks: dict[str, str] = {}

        def report(name: str, message: str) -> None:
            damaged.append(message)

        # A yank whose reason is unreadable still holds.
        yanks |= {name: yank.reason for name, yank in self._decoded("yanked", _Yank, yanks.__setitem__)}
        speedups = {name: found.speedups for name, found in self._decoded("speedups", _Speedups, report)}
        wheels = []
        stored = (
            (prefix, *pair) for prefix in _ENTRY_PREFIXES for pair in self._decoded(prefix, Entry, report)
        )
        for prefix, name, entry in stored:
            if entry.filename != name or not entry.manifest.targets:
                report(name, f"{prefix}/{name}.json is damaged: it does not describe {name}.")
            elif name in yanks or name in speedups:
                wheels.append(replace(entry, yanked=yanks.get(name), speedups=speedups.get(name, ())))
            else:
                wheels.append(entry)
        return Listing(tuple(sorted(wheels, key=lambda entry: entry.created)), tuple(damaged))

    def entry(self, filename: str) -> Entry | None:
        for key in (f"{prefix}/{filename}.json" for prefix in _ENTRY_PREFIXES):
            if (content := self.blobs.read(key)) is not None:
                return records.from_json(content, Entry, f"{key} in {self.location}")
        return None

    def _require(self, filename: str) -> Entry:
        if entry := self.entry(filename):
            return entry
        raise Missing(f"{self.location} holds no {filename}.", "`tfbuild cache list` shows what it holds.")

    def _is_intact(self, entry: Entry) -> bool:
        try:
            return store.matches(self.opener(entry), entry.sha256)
        except Missing:
            return False

    def push(self, wheel: Path, entry: Entry) -> bool:
        """Pushing a wheel again also mends its stored file, if that is damaged."""
        stored = self.entry(entry.filename)
        if stored is None or (stored.sha256 == entry.sha256 and not self._is_intact(stored)):
            self.blobs.write(file_key(entry), wheel)
            self.blobs.write(f"{file_key(entry)}.metadata", store.core_metadata(wheel))
        if stored is None:
            prefix = "add-ons" if entry.manifest.against else "entries"
            if self.blobs.create(
                f"{prefix}/{entry.filename}.json", records.to_json(replace(entry, yanked=None, speedups=()))
            ):
                return True
            stored = self._require(entry.filename)
            if stored.sha256 != entry.sha256:
                self._delete_files(entry)
        if stored.sha256 != entry.sha256:
            raise Conflict(
                f"{self.location} already holds other bytes under the name {entry.filename}.",
                "Entries never change. Build the wheel again, which gives it a name of its own.",
            )
        return False

    def opener(self, entry: Entry) -> download.Opener:
        return self.blobs.opener(file_key(entry))

    def url(self, entry: Entry) -> str:
        return self.blobs.url(file_key(entry))

    def _delete_files(self, entry: Entry) -> None:
        self.blobs.delete(f"{file_key(entry)}.metadata")
        self.blobs.delete(file_key(entry))

    def remove(self, filename: str) -> None:
        entry = self._require(filename)
        for prefix in (*_ENTRY_PREFIXES, "yanked", "speedups"):
            self.blobs.delete(f"{prefix}/{filename}.json")
        self._delete_files(entry)

    def yank(self, filename: str, reason: str | None) -> None:
        self._require(filename)
        if reason is None:
            self.blobs.delete(f"yanked/{filename}.json")
        else:
            self.blobs.write(f"yanked/{filename}.json", records.to_json(_Yank(reason)))

    def record(self, filename: str, speedups: tuple[Speedup, ...]) -> None:
        self._require(filename)
        self.blobs.write(f"speedups/{filename}.json", records.to_json(_Speedups(speedups)))
