"""Whether a plan can be carried out here, and whether its wheel would run on the targets."""

from tfbuild.errors import Refused
from tfbuild.machine import features
from tfbuild.machine.model import Cpu
from tfbuild.plan import toolchain
from tfbuild.plan.model import Blocker, Facts, FullWheel, Remarks, Request
from tfbuild.units import numbers

# Threads moved into libc with this version, so nothing linked against it or a later one runs on an earlier one.
_MERGED_GLIBC = (2, 34)


def check_quick(facts: Facts, cpus: dict[str, Cpu]) -> None:
    if not facts.recipe.quick:
        raise Refused(
            f"--quick does not support TensorFlow {facts.release}.",
            "Use --tf 2.16 or newer, or a full build.",
        )
    for name, cpu in cpus.items():
        if facts.against:
            _check_full_wheel(facts.against, name, cpu)
        elif missing := features.of_stock(facts.recipe, cpu.arch) - set(cpu.features):
            raise Refused(
                f"--quick adds to the stock wheel, which cannot run on {name}: it lacks "
                f"{features.titles(cpu.arch, missing)}.",
                "Make a full build instead: the same command without --quick. For one that you have, give --against.",
            )


def _check_full_wheel(full: FullWheel, name: str, cpu: Cpu) -> None:
    hint = "Name the machine that it is for with --target."
    if full.arch != cpu.arch:
        raise Refused(f"The wheel of --against is for {full.arch}, and {name} is {cpu.arch}.", hint)
    if missing := set(full.features) - set(cpu.features):
        raise Refused(
            f"The wheel of --against cannot run on {name}, which lacks {features.titles(cpu.arch, missing)}.",
            hint,
        )


def check(
    request: Request, facts: Facts, arch: str, glibc: str | None, hermetic: bool, remarks: Remarks
) -> None:
    builder = facts.engine.arch or (facts.host.cpu.arch if facts.host.cpu else arch)
    if builder != arch:
        where = f"The {facts.engine.kind} engine" if facts.engine.is_container else "This machine"
        remarks.blockers.append(
            Blocker(
                f"{where} is {builder}, and tfbuild does not build for another architecture ({arch}).",
                f"Run the same command on an {arch} machine.",
            )
        )
    _check_compiler(request, facts, hermetic, remarks)
    for machine in facts.targets:
        if machine.glibc and glibc and numbers(machine.glibc) < numbers(glibc):
            _glibc_too_old(machine.name, machine.glibc, glibc, facts, hermetic, remarks)
    if (
        facts.cuda
        and not facts.cuda.hermetic
        and not facts.cuda.toolkit_paths
        and not facts.engine.is_container
    ):
        remarks.blockers.append(
            Blocker(
                f"TensorFlow {facts.release} needs an installed CUDA toolkit with cuDNN 8, and none here fits.",
                "Name one with --cuda-toolkit, or build in a container.",
            )
        )


def _check_compiler(request: Request, facts: Facts, hermetic: bool, remarks: Remarks) -> None:
    compiler = facts.toolchain.compiler
    wanted = toolchain.wanted_compilers(request, facts.recipe, facts.cuda)
    if not facts.toolchain.known and facts.engine.is_container:
        remarks.notes.append(f"{compiler} is assumed until the image has been built and looked at.")
    elif not facts.toolchain.known:
        hint = (
            "Install g++ or clang, or set CXX." if request.quick else f"Install one of: {', '.join(wanted)}."
        )
        remarks.blockers.append(Blocker("No suitable C++ compiler was found.", hint))
    elif request.quick:
        oldest = toolchain.OLDEST_FOR_QUICK
        if compiler.major < oldest[compiler.kind]:
            hint = f"Install GCC {oldest['gcc']} or Clang {oldest['clang']} or newer, and name it with --compiler."
            remarks.blockers.append(Blocker(f"{compiler} is too old for a quick build.", hint))
    elif not hermetic and f"{'clang' if compiler.kind == 'clang' else 'g++'}-{compiler.major}" not in wanted:
        problem = f"{compiler} is not known to build TensorFlow {facts.recipe.line}"
        if facts.cuda and not facts.cuda.hermetic:
            remarks.blockers.append(
                Blocker(f"{problem} with CUDA {facts.cuda.version}.", f"Use {wanted[0]}.")
            )
        else:
            remarks.warnings.append(f"{problem}; {wanted[0]} is.")


def _glibc_too_old(
    name: str, has: str, builds_with: str, facts: Facts, hermetic: bool, remarks: Remarks
) -> None:
    message = f"{name} has glibc {has}, and the wheel is built against glibc {builds_with}."
    if hermetic:
        hint = f"The compiler of TensorFlow {facts.recipe.line} brings that glibc, so this recipe cannot reach {has}."
    else:
        hint = f"This build cannot reach {has}: use a --base-image with that glibc or an older one"
        hint += ", or --tf 2.21 or newer, which builds against 2.27." if numbers(has) >= (2, 27) else "."
    if hermetic or numbers(has) < _MERGED_GLIBC <= numbers(builds_with):
        remarks.blockers.append(Blocker(message, hint))
    else:
        remarks.warnings.append(f"{message} It may not load there. {hint}")
