"""Makes the finished wheel from an unpacked one: true tags, a local version and the manifest."""

import csv
import hashlib
import io
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from tfbuild import __version__, files, records
from tfbuild.units import major_minor, numbers
from tfbuild.wheels import archive, elf, manifest
from tfbuild.wheels.manifest import Manifest

_OLDEST_GLIBC = "2.17"  # The oldest that pip accepts in a tag for both architectures.


def _plain_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def edited_metadata(metadata: str, name: str, version: str, requirements: Sequence[str]) -> str:
    head, separator, body = metadata.replace("\r\n", "\n").partition("\n\n")
    head = re.sub(r"(?m)^Name:.*", f"Name: {name}", head.rstrip("\n"), count=1)
    head = re.sub(r"(?m)^Version:.*", f"Version: {version}", head, count=1)
    return (
        head
        + "".join(f"\nRequires-Dist: {requirement}" for requirement in requirements)
        + (separator or "\n")
        + body
    )


def pack(folder: Path, draft: Manifest, requirements: Sequence[str], output: Path) -> tuple[Path, Manifest]:
    """`folder` holds the wheel's files and a .dist-info folder with METADATA. It is changed in place."""
    libraries = elf.libraries_in(folder)
    glibc, glibcxx = (elf.newest_version(libraries, family) for family in ("GLIBC", "GLIBCXX"))
    needed_glibc = major_minor(max(glibc[0] if glibc else _OLDEST_GLIBC, _OLDEST_GLIBC, key=numbers))
    final = replace(draft, glibc=needed_glibc, glibcxx=glibcxx[0] if glibcxx else None, tfbuild=__version__)

    info = next(folder.glob("*.dist-info"))
    (info / "RECORD").unlink(missing_ok=True)
    content = [(str(path.relative_to(folder)), files.sha256(path)) for path in _plain_files(folder)]
    content_hash = files.digest_of([content, list(requirements), records.to_json(final).decode()])
    label = final.targets[-1].label + (
        f".cu{major_minor(final.cuda.version).replace('.', '')}" if final.cuda else ""
    )
    if final.against and final.python:
        # A number sorts above a word, so an installer prefers this add-on to stock's, as it does the full wheel.
        label = f"{final.python.replace('.', '')}.{label}"
    # The letter keeps a hash of digits from being read as a number, which would lose its leading zeros.
    final = replace(final, version=f"{final.tensorflow}+{label}.h{content_hash[:10]}")

    stem = f"{re.sub(r'[-_.]+', '_', final.name).lower()}-{final.version}"
    python = f"cp{final.python.replace('.', '')}" if final.python else None
    tag = f"{python or 'py3'}-{python or 'none'}-manylinux_{needed_glibc.replace('.', '_')}_{final.arch}"
    info = info.rename(folder / f"{stem}.dist-info")
    metadata = (info / "METADATA").read_text(encoding="utf-8")
    (info / "METADATA").write_text(
        edited_metadata(metadata, final.name, final.version, requirements), encoding="utf-8"
    )
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: tfbuild\nRoot-Is-Purelib: false\nTag: {tag}\n"
    )
    (info / manifest.FILE_NAME).write_bytes(records.to_json(final))
    for data in folder.glob("*.data"):
        data.rename(folder / f"{stem}.data")
    wheel = output / f"{stem}-{tag}.whl"
    write_zip(folder, info, wheel)
    return wheel, final


def write_zip(folder: Path, info: Path, wheel: Path) -> None:
    """The same files give the same bytes: the order and the dates are fixed."""
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")

    def member(path: Path, executable: bool) -> zipfile.ZipInfo:
        entry = zipfile.ZipInfo(str(path.relative_to(folder)))
        entry.compress_type = zipfile.ZIP_DEFLATED
        entry.external_attr = (0o100755 if executable else 0o100644) << 16
        return entry

    with files.replacing(wheel) as output, zipfile.ZipFile(output, "w") as zipped:
        for path in sorted(_plain_files(folder), key=lambda path: path.is_relative_to(info)):
            status, digest = path.stat(), hashlib.sha256()
            entry = member(path, bool(status.st_mode & 0o100))
            entry.file_size = status.st_size
            with path.open("rb") as source, zipped.open(entry, "w") as copy:
                for chunk in files.chunks(source):
                    digest.update(chunk)
                    copy.write(chunk)
            rows.writerow([entry.filename, f"sha256={archive.record_hash(digest.digest())}", status.st_size])
        entry = member(info / "RECORD", False)
        rows.writerow([entry.filename, "", ""])
        zipped.writestr(entry, record.getvalue())
