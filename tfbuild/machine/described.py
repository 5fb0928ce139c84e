"""Another machine, from its name or from what was pasted of it."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from tfbuild import records, text
from tfbuild.errors import InputError, UsageError, did_you_mean
from tfbuild.machine import cpu_names, cpu_text, cuda_text, host
from tfbuild.machine.model import Cuda, Machine

_QUOTE_OR_FENCE = re.compile(r"^(?:[ \t]*>)+ ?|^[ \t]*```\w*$|`", re.MULTILINE)
_REPORT_START = re.compile(r'\{\s*"(?:name|os|cpu|schema|advice)"\s*:')
_GLIBC = re.compile(r"(?:^ldd \(.*\)|^glibc) (\d+\.\d+)", re.MULTILINE)


def _normalised(pasted: str) -> str:
    """Replaces full-width and other look-alike characters. In pieces, as a run of accents takes quadratic time."""
    pieces = (pasted[start : start + 256] for start in range(0, len(pasted), 256))
    return "".join(unicodedata.normalize("NFKC", piece) for piece in pieces)


def parse(pasted: str, name: str) -> Machine:
    content = _QUOTE_OR_FENCE.sub("", text.printable(_normalised(text.plain(pasted)))).replace("\\_", "_")
    if reports := _reports(content, name):
        return replace(reports[0], name=name)
    try:
        cpu = cpu_text.parse(content)
    except InputError as error:
        raise InputError(f"{name}: {error.message}", error.hint) from None
    cuda = cuda_text.parse(content)
    if cpu is None and cuda == Cuda():
        raise InputError(
            f"{name} has no CPU flags line, and nothing from nvidia-smi, nvcc or cuDNN.",
            cpu_text.HOW_TO_CAPTURE,
        )
    glibc = _GLIBC.search(content)
    system = "macos" if cpu_text.is_mac(content) else None
    return Machine(name=name, os=system, cpu=cpu, cuda=cuda, glibc=glibc[1] if glibc else None)


def _reports(content: str, name: str) -> list[Machine]:
    """The output of `detect --json` in a text."""
    found = []
    if '"features"' not in content and '"driver_cuda"' not in content:
        return []
    joined = content.replace("\n", "")  # A terminal may have wrapped it inside a string.
    end = 0
    while start := _REPORT_START.search(joined, end):
        try:
            data, end = json.JSONDecoder(strict=False).raw_decode(joined, start.start())
        except (ValueError, RecursionError):
            raise InputError(
                f"{name} holds JSON that is cut off or damaged.", "Copy it again, whole."
            ) from None
        found.append(records.from_json(json.dumps(data).encode(), Machine, name))
    if len(found) > 1:
        raise InputError(f"{name} describes {len(found)} machines.", "Put each in a file of its own.")
    return found


def from_files(names: Sequence[str]) -> Machine:
    """One machine, of which each file may tell a part."""
    parts = [parse(text.read(name), "standard input" if name == "-" else name) for name in names]
    machine = parts[0]
    for part in parts[1:]:
        machine = _merged(machine, part)
    return machine


def _merged(first: Machine, second: Machine) -> Machine:
    cpu = first.cpu or second.cpu
    if cpu and second.cpu and cpu != second.cpu:
        if cpu.arch != second.cpu.arch:
            raise InputError(
                f"{first.name} and {second.name} describe different architectures.",
                "Read them one at a time.",
            )
        shared = set(cpu.features) & set(second.cpu.features)
        cpu = cpu_names.make_cpu(cpu.arch, shared, cpu.model, cpu.vendor)
    cuda = Cuda(*(getattr(first.cuda, key) or getattr(second.cuda, key) for key in Cuda.__struct_fields__))
    if any(gpu.capability for gpu in second.cuda.gpus) and not any(gpu.capability for gpu in first.cuda.gpus):
        cuda = replace(cuda, gpus=second.cuda.gpus)
    name = f"{first.name}, {second.name}"
    return replace(first, name=name, cpu=cpu, cuda=cuda, glibc=first.glibc or second.glibc)


def target(name: str) -> Machine:
    """What `--target` names. A CPU's name wins over a file of that name, which `./` reaches."""
    if cpu := cpu_names.named_cpu(name):
        return Machine(name=name, cpu=cpu)
    if name == "-" or Path(name).exists():
        machine = from_files([name])
        if machine.os in ("macos", "windows"):  # It lends its CPU to a Linux container or VM.
            return replace(machine, os=None, glibc=None, glibcxx=None)
        return machine
    if name.lower() == "native":
        raise UsageError(
            "'native' means another CPU on each machine.", "Leave out --target for this machine."
        )
    hint = "Check the path." if re.search(r"[/.]", name) else did_you_mean(name, cpu_names.target_names())
    raise UsageError(f"The target '{name}' is neither a known CPU nor a file.", hint)


def machines(targets: Sequence[str], glibc: str | None = None, *, gpus: bool = False) -> tuple[Machine, ...]:
    """What `--target` and `--glibc` describe, or else this machine."""
    found = [target(name) for name in dict.fromkeys(targets)]
    if not found:
        this = host.describe(cuda=gpus)
        found = [this if this.os == "linux" else replace(this, os=None)]
    return tuple(replace(machine, glibc=glibc, glibcxx=None) if glibc else machine for machine in found)
