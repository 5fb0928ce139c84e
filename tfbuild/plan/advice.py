"""What is worth doing on a machine, and why."""

from collections.abc import Sequence

from tfbuild import recipes
from tfbuild.machine import features
from tfbuild.machine.model import Cpu, Gpu, Machine
from tfbuild.plan import cpu_flags, cuda
from tfbuild.recipes import Recipe
from tfbuild.records import Record
from tfbuild.units import numbers


class InstalledWheel(Record, frozen=True):
    name: str
    version: str
    problems: tuple[str, ...] | None  # Why it cannot run here. None where its needs are not known.
    owns_tensorflow: bool
    faults: str | None = None  # What is known to be wrong with it, and the next step.


def advise(machine: Machine, recipe: Recipe, target_option: str = "") -> list[str]:
    """`target_option` is what a command needs in order to mean this machine."""
    found = []
    if machine.os in ("macos", "windows"):
        found.append(
            f"tfbuild builds Linux wheels only. On {'macOS' if machine.os == 'macos' else 'Windows'} itself, use the "
            "stock wheel; the advice below is for a Linux container or VM on this CPU."
        )
    if machine.cpu:
        found += _for_cpu(machine.cpu, recipe, target_option, bool(machine.cuda.gpus))
    if machine.glibc and numbers(machine.glibc) < numbers(recipe.stock_glibc):
        older = [
            line
            for line in recipes.lines()
            if numbers(recipes.recipe(line).stock_glibc) <= numbers(machine.glibc)
        ]
        found.append(
            f"Stock TensorFlow {recipe.line} needs glibc {recipe.stock_glibc}, and this system has {machine.glibc}. "
            + (f"Use TensorFlow {older[-1]}, or a container." if older else "Use a container.")
        )
    return found + _for_gpus(machine, recipe, target_option)


def _for_cpu(cpu: Cpu, recipe: Recipe, target: str, has_gpu: bool) -> list[str]:
    if cpu.arch not in cpu_flags.ARCHES:
        return [
            f"There is no stock TensorFlow for {cpu.arch}, and tfbuild builds only for x86-64 and aarch64."
        ]
    if cpu.arch == "aarch64":
        return [
            "The stock aarch64 wheel picks its Arm Compute Library code at run time, so a full rebuild will gain little. "
            "`tfbuild tune` may."
        ]
    if missing := features.of_stock(recipe, cpu.arch) - set(cpu.features):
        found = []
        if cpu.has("hypervisor") and not cpu.has("avx"):
            found.append(
                "This is a VM, and it hides AVX unless its host is very old. Pass the host CPU through first "
                "(QEMU: -cpu host; libvirt: host-passthrough; Proxmox: type host): stock then runs with no build."
            )
        crash = (
            f"Stock TensorFlow {recipe.line} will crash here with `Illegal instruction`: it needs "
            f"{features.titles(cpu.arch, missing)}. Build one that runs: `tfbuild wheel{target}`."
        )
        if cpu.has("avx"):
            crash += " Older releases need only AVX, and run as they are."
        return [*found, crash]
    if not cpu.has("avx2", "fma"):
        return [
            "Stock already uses nearly all that this CPU has, so a full rebuild will gain little. "
            f"`tfbuild wheel --quick{target}` may still gain by its algorithms, and `tfbuild tune` by settings."
        ]
    quick = (
        f"`tfbuild wheel --quick{target}` takes minutes, and speeds up ordinary Keras models: float32 convolutions, "
        "matrix products and normalisation, and also math functions, activations, reductions and image augmentation. "
        f"It brings faster algorithms, and uses {'AVX-512' if cpu.level == 4 else 'AVX2'} and FMA where stock does not."
    )
    if has_gpu:
        quick += (
            " That is for runs on the CPU alone: its kernels stay off while a GPU is visible, "
            "unless TensorFlow is `tensorflow-cpu`."
        )
    found = [quick]
    if not features.ONEDNN_BY_DEFAULT & set(cpu.features):
        found.append(
            "oneDNN is off by default on this CPU. TF_ENABLE_ONEDNN_OPTS=1 may speed up some models; "
            "`tfbuild tune` measures it."
        )
    if features.BF16 & set(cpu.features):
        found.append("This CPU computes in bfloat16. `tfbuild tune --allow-bf16` trades precision for speed.")
    return found


def _for_gpus(machine: Machine, recipe: Recipe, target: str) -> list[str]:
    state = machine.cuda
    found = [state.problem] if state.problem else []
    if state.hidden_gpus:
        found.append(f"CUDA_VISIBLE_DEVICES hides {state.hidden_gpus} of this machine's GPUs.")
    toolkit = cuda.toolkit_facts(recipe.cuda.default)
    if state.driver and toolkit and numbers(state.driver) < numbers(toolkit.driver):
        found.append(
            f"TensorFlow {recipe.line} uses CUDA {recipe.cuda.default}, which needs driver {toolkit.driver} or newer. "
            f"Update the driver ({state.driver}) first: no rebuild of this release will help."
        )
    return found + list(dict.fromkeys(_for_gpu(gpu, recipe, target) for gpu in state.gpus))


def _for_gpu(gpu: Gpu, recipe: Recipe, target: str) -> str:
    capability = gpu.best_capability
    if capability is None:
        return (
            f"The capability of the {gpu.name} is not known. "
            "`nvidia-smi --query-gpu=name,compute_cap --format=csv` prints it."
        )
    subject = f"the {gpu.name} (capability {capability})"
    coverage = features.gpu_coverage(recipe.cuda.stock_capabilities, capability)
    if coverage == "native":
        return f"Stock already covers {subject}, so a rebuild will gain nothing on it. Install tensorflow[and-cuda]."
    build = f"`tfbuild wheel --cuda{target}`"
    if coverage == "ptx":
        return f"Stock lacks machine code for {subject}: the driver must compile its kernels first, slowly. Build {build}."
    for line in reversed(recipes.lines()):
        other = recipes.recipe(line).cuda
        if features.gpu_coverage(other.stock_capabilities, capability):
            toolkit = cuda.toolkit_facts(recipe.cuda.default)
            choice = f", or build {build}" if toolkit and capability in toolkit.capabilities else ""
            return f"Stock {recipe.line} lacks {subject}. Use stock TensorFlow {line}{choice}."
    return f"Stock lacks {subject}, and no release that tfbuild builds can use it."


def about_environment(wheels: Sequence[InstalledWheel]) -> list[str]:
    if not wheels:
        return ["The active environment holds no TensorFlow."]
    found = []
    for wheel in wheels:
        if wheel.problems is None:
            verdict = "a source build whose needs are not known; `tfbuild verify` checks its wheel"
        else:
            verdict = (
                f"which cannot run here: {'; '.join(wheel.problems)}"
                if wheel.problems
                else "which can run here"
            )
        found.append(f"The active environment holds {wheel.name} {wheel.version}, {verdict}.")
        if wheel.faults:
            found.append(wheel.faults)
    if len(owners := [wheel.name for wheel in wheels if wheel.owns_tensorflow]) > 1:
        found.append(
            f"{' and '.join(owners)} overlap: they write the same files. Uninstall them all, then install one."
        )
    return found
