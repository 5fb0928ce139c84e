"""Python interpreters and what is installed in them."""

import json
import os
import re
import shutil
import site
import sys
from collections.abc import Sequence
from pathlib import Path

from tfbuild import process
from tfbuild.errors import UsageError
from tfbuild.machine.model import Installed, Python

# Distributions that all own the `tensorflow` folder, and so overwrite each other.
TENSORFLOW_NAMES = r"(intel-)?tensorflow(-(cpu|gpu|cpu-aws|aarch64|intel|macos|rocm))?|tf-nightly(-cpu|-gpu)?"
STOCK_NAMES = r"tensorflow(-cpu)?"
_DESCRIBE = (
    "import json, site, sys;"
    "print(json.dumps(['%d.%d' % sys.version_info[:2], site.getsitepackages()"
    " + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]))"
)


def active() -> Python:
    """The activated environment's Python; else ours, unless ours is private to a tool installer."""
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        prefix = os.environ.get(variable)
        if prefix and Path(prefix) != Path(sys.prefix) and (found := _in_environment(Path(prefix))):
            return at(found)
        if prefix and Path(prefix) == Path(sys.prefix):
            break
    else:
        is_private = any(
            Path(sys.prefix, name).exists() for name in ("pipx_metadata.json", "uv-receipt.toml")
        )
        if is_private and (found := shutil.which("python3")):
            return at(found)
    folders = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    return Python(f"{sys.version_info.major}.{sys.version_info.minor}", sys.executable, tuple(folders))


def _in_environment(prefix: Path) -> str | None:
    return shutil.which("python", path=os.pathsep.join(str(prefix / name) for name in ("bin", "Scripts", "")))


def at(path: str) -> Python:
    try:
        version, folders = json.loads(process.output_or_nothing([path, "-c", _DESCRIBE]).splitlines()[-1])
    except (IndexError, ValueError, TypeError):
        raise UsageError(
            f"{path} does not run as a Python.", "Give --python a version such as 3.12, or a path."
        ) from None
    return Python(version, str(Path(path).absolute()), tuple(folders))


def chosen(choice: str | None) -> Python:
    """What `--python` names. A bare version need not be installed."""
    if choice is None:
        return active()
    if match := re.fullmatch(r"(\d\.\d+)(\.\d+)?", choice):
        current = active()
        return current if current.version == match[1] else Python(match[1])
    found = _in_environment(Path(choice)) if Path(choice).is_dir() else shutil.which(choice)
    return at(found or choice)


def installed(site_packages: Sequence[str], pattern: str) -> list[Installed]:
    found = []
    for folder in dict.fromkeys(Path(name).resolve() for name in site_packages):
        for dist_info in sorted(folder.glob("*.dist-info")):
            name, _, version = dist_info.stem.partition("-")
            if re.fullmatch(pattern, name := name.lower().replace("_", "-")):
                found.append(Installed(name, version, str(dist_info)))
    return found
