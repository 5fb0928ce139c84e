"""Reads the output of nvidia-smi and nvcc, and cuDNN's version header."""

import re

from msgspec.structs import replace

from tfbuild import recipes
from tfbuild.machine.model import Cuda, Gpu

PROBLEMS = {
    "driver-library-mismatch": "The loaded NVIDIA driver and its libraries are of different versions. "
    "Reboot, which loads the new driver.",
    "no-driver": "nvidia-smi cannot reach the NVIDIA driver. Install or load the driver; "
    "after a kernel update, rebuild its module.",
    "no-devices": "The NVIDIA driver runs but finds no GPU. Look for NVRM lines in `dmesg`; "
    "in a container, start it with --gpus all.",
    "access-blocked": "The operating system blocks access to the GPU. In WSL, update the Windows driver and "
    "restart WSL; in a container, start it with --gpus all.",
    "field-unsupported": "This nvidia-smi is too old to report compute capabilities. Update the driver, "
    "or name them with --cuda-arch.",
    "hung": "nvidia-smi does not answer, so the driver or a GPU is stuck. Look for Xid lines in `dmesg`, and reboot.",
    "driver-missing": "An NVIDIA GPU is on the PCI bus, but no driver answers. Install the NVIDIA driver; "
    "in a container, start it with --gpus all.",
    "failed": "nvidia-smi failed. Run it yourself to see why; a reboot or a reinstalled driver cures most cases.",
}
# Matched with all white space removed, so that wrapping does not matter.
_ERROR_TEXTS = {
    "driver/libraryversionmismatch": "driver-library-mismatch",
    "couldn'tcommunicatewiththenvidiadriver": "no-driver",
    "drivernotloaded": "no-driver",
    "nodeviceswerefound": "no-devices",
    "gpuaccessblocked": "access-blocked",
    "insufficientpermissions": "access-blocked",
    "isnotavalidfieldtoquery": "field-unsupported",
    "failedtoinitializenvml": "failed",
    "unabletodeterminethedevicehandle": "failed",
}
_FIRST_CELL = re.compile(r"\|\s*+(\d{1,4})\s([^|]*+)\|")
_PERSISTENCE_MODES = ("on", "off", "n/a", "wddm", "tcc", "mcdm")
_LISTED_GPU = re.compile(r"^[ \t]*GPU (\d{1,4}): (.+?) \(UUID", re.MULTILINE | re.IGNORECASE)
_LONGEST_ROW = 200
_CSV_SHAPES = {
    "name": r"(NVIDIA|Tesla|GeForce|Quadro|TITAN) [\w ()-]+",
    "compute_cap": r"\d\d?\.\d",
    "driver_version": r"\d{3}\.\d+(\.\d+)?",
    "memory.total": r"\d+ MiB",
}
_CSV_COLUMNS = {"name", "gpu_name", "compute_cap", "driver_version"}


def with_problem(cuda: Cuda, kind: str) -> Cuda:
    return replace(cuda, problem=PROBLEMS[kind], problem_kind=kind)


def parse(text: str) -> Cuda:
    rows = _table_rows(text)
    header = "".join(_squeezed(row) for row in rows if "nvidia-smi" in row.lower())
    listed, listed_driver = _csv(text)
    gpus = (
        listed
        or _table_gpus(rows)
        or [Gpu(name, index=int(index)) for index, name in _LISTED_GPU.findall(text)]
    )
    cuda = Cuda(
        driver=_find(r"(?:driver|kmd) *version\s*:\s*(\d+\.\d+(?:\.\d+)?)", header, text) or listed_driver,
        driver_cuda=_find(r"cuda *(?:umd *)?version\s*:\s*(\d+\.\d+)", header, text),
        toolkit=toolkit_version(text),
        cudnn=cudnn_version(text),
        gpus=tuple(
            gpu if gpu.capability else replace(gpu, likely_capability=_guess(gpu.name)) for gpu in gpus
        ),
    )
    squeezed = _squeezed(text)
    kind = next((kind for words, kind in _ERROR_TEXTS.items() if words in squeezed), None)
    return with_problem(cuda, kind) if kind else cuda


def toolkit_version(text: str) -> str | None:
    return _find(r"release\s+\d+\.\d+\s*,\s*V(\d+\.\d+\.\d+)", text)


def cudnn_version(text: str) -> str | None:
    parts = [_find(rf"define\s+CUDNN_{name}\s+(\d+)", text) for name in ("MAJOR", "MINOR", "PATCHLEVEL")]
    return ".".join(part for part in parts if part) if parts[0] and parts[1] else None


def _find(pattern: str, *texts: str) -> str | None:
    return next((match[1] for text in texts if (match := re.search(pattern, text, re.IGNORECASE))), None)


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())


def _guess(name: str) -> str | None:
    table = recipes.cuda_table().gpus
    return next(
        (value for pattern, value in table.items() if re.search(pattern, name[:_LONGEST_ROW], re.IGNORECASE)),
        None,
    )


def _table_rows(text: str) -> list[str]:
    """The rows of nvidia-smi's table, each on one line again."""
    rows: list[str] = []
    for line in filter(None, map(str.strip, text.split("\n"))):
        last = rows[-1] if rows and len(rows[-1]) < _LONGEST_ROW else ""
        bars = 2 if "nvidia-smi" in last.lower() else 4
        starts_row = re.match(r"\+|\|[-=]|\|\s*\d+\s+[a-z]", line, re.IGNORECASE)
        if last.startswith("|") and last.count("|") < bars and not starts_row:
            rows[-1] += " " + line
        elif line[0] in "|+":
            rows.append(line)
    return rows


def _named_in(row: str) -> Gpu | None:
    """Reads a row that starts with a GPU's index, name and persistence mode."""
    cell = _FIRST_CELL.match(row)
    words = cell[2].split() if cell else []
    name = " ".join(words[:-1])
    if cell and re.search(r"[A-Za-z]", name) and words[-1].lower() in _PERSISTENCE_MODES:
        return Gpu(name, index=int(cell[1]))
    return None


def _table_gpus(rows: list[str]) -> list[Gpu]:
    gpus: list[Gpu] = []
    in_gpu = False
    for row in rows:
        if re.search(r"processes\s*:|mig devices", row, re.IGNORECASE):
            in_gpu = False
        elif gpu := _named_in(row):
            gpus.append(gpu)
            in_gpu = True
        elif in_gpu and (memory := _find(r"mib/(\d{1,9})mib", _squeezed(row))):
            gpus[-1] = replace(gpus[-1], memory=int(memory) << 20)
        elif in_gpu and (mig := _find(r"(enabled|disabled)\|", _squeezed(row))):
            gpus[-1] = replace(gpus[-1], mig=mig == "enabled")
        elif row.startswith("+"):
            in_gpu = False
    return gpus


def _csv(text: str) -> tuple[list[Gpu], str | None]:
    """The GPUs and the driver from `--query-gpu=... --format=csv`, with its columns in any order."""
    # A spreadsheet saves it with quotes, and with tabs or semicolons.
    lines = [
        re.sub(r"[;\t]", ",", line.strip()).replace('"', "") for line in text.split("\n") if line.strip()
    ]
    start = next((at for at, line in enumerate(lines) if _is_csv_header(line)), None)
    if start is None:
        return _headless_csv(lines)
    # Both the header and a row may be wrapped over several lines.
    body = next((at for at in range(start + 1, len(lines)) if re.search(r"\d", lines[at])), len(lines))
    columns = [re.sub(r"\[.*", "", name) for name in _squeezed("".join(lines[start:body])).split(",")]
    gpus, driver, commas = [], None, 0
    pending: list[str] = []
    for line in lines[body:]:
        if not pending and "," not in line:
            continue
        pending.append(line)
        commas += line.count(",")
        if commas < len(columns) - 1:
            continue
        row = dict(zip(columns, " ".join(pending).split(","), strict=False))
        pending, commas = [], 0
        if gpu := _csv_gpu(row):
            gpus.append(gpu)
            driver = driver or _find(r"^(\d+\.\d+(?:\.\d+)?)$", _squeezed(row.get("driver_version", "")))
    return gpus, driver


def _headless_csv(lines: list[str]) -> tuple[list[Gpu], str | None]:
    """With `--format=csv,noheader`, the shape of a value has to say what it is."""
    gpus, driver = [], None
    for line in lines:
        cells = [cell.strip() for cell in line.split(",")]
        row = {
            column: cell
            for cell in cells
            for column, shape in _CSV_SHAPES.items()
            if re.fullmatch(shape, cell, re.IGNORECASE)
        }
        if "name" in row and len(row) > 1 and (gpu := _csv_gpu(row)):
            gpus.append(gpu)
            driver = driver or row.get("driver_version")
    return gpus, driver


def _is_csv_header(line: str) -> bool:
    names = _squeezed(line).split(",")
    return (
        "=" not in line and bool(_CSV_COLUMNS & set(names)) and (len(names) > 1 or names == ["compute_cap"])
    )


def _csv_gpu(row: dict[str, str]) -> Gpu | None:
    values = {column: _squeezed(value) for column, value in row.items()}
    capability = _find(r"^(\d+\.\d)$", values.get("compute_cap", ""))
    typed = [
        values[column]
        for column in ("index", "compute_cap", "driver_version", "memory.total")
        if column in values
    ]
    if typed and not any(re.match(r"\d|\[?n/a|\[not", value) for value in typed):
        return None  # Some other text with commas, further down.
    memory = _find(r"^(\d{1,9})(?!\d)", values.get("memory.total", ""))
    index = _find(r"^(\d{1,4})$", values.get("index", ""))
    return Gpu(
        name=" ".join((row.get("name") or row.get("gpu_name") or "GPU").split()),
        capability=capability,
        memory=int(memory) << 20 if memory else None,
        mig={"e": True, "d": False}.get(values.get("mig.mode.current", "")[:1]),
        index=int(index) if index else None,
    )
