"""Where tfbuild keeps its state, and where its own data files are."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent

# Every folder that tfbuild makes in its home. `clean` touches nothing else.
AREAS = {
    "work": "unfinished builds and quick-build objects",
    "bazel-cache": "Bazel's compiled actions and downloads",
    "sources": "unpacked and cloned source trees",
    "downloads": "release archives, Bazel and stock headers",
    "envs": "environments for checks and benchmarks",
    "memo": "checksums and listings that can be computed again",
    "logs": "build logs",
    "wheels": "the local wheel cache",
    "results": "saved comparisons and tuned settings",
}
OWNER_MARK = ".made-by-tfbuild"


def home() -> Path:
    if chosen := os.environ.get("TFBUILD_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("tfbuild")


def area(name: str) -> Path:
    """One of AREAS, made on first use. A folder of that name that was there before is not marked as ours."""
    folder = home() / name
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return folder
    (folder / OWNER_MARK).touch()
    return folder


def data_file(name: str) -> Path:
    """`recipes`, `kernels` or `Dockerfile`: inside an installed package, or at the top of a checkout."""
    packaged = PACKAGE / "data" / name
    return packaged if packaged.exists() else PACKAGE.parent / name
