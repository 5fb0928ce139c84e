"""Puts a Plan together."""

import re

from msgspec.structs import replace

from tfbuild import files, recipes, text
from tfbuild.errors import Refused, UsageError
from tfbuild.machine import features
from tfbuild.machine.model import Compiler
from tfbuild.plan import (
    bazel_options,
    configure,
    cpu_flags,
    feasibility,
    release,
    resources,
    steps,
    user_flags,
)
from tfbuild.plan.model import CONTAINER_ROOT, Facts, Plan, Remarks, Request, Variant
from tfbuild.plan.user_flags import UserFlags

DEFAULT_NAMES = {"full": "tensorflow", "lite": "tflite-runtime", "quick": "tfbuild-kernels"}
# Bazel options that say where or how fast to build, and so stay out of the digest.
_NEUTRAL_OPTION = re.compile(
    r"--(no)?(remote_|bes_|tls_|google_|local_|jobs|disk_cache|repository_cache|distdir|keep_going|subcommands"
    r"|verbose_|show_|profile|credential_helper|experimental_repository_disable_download)"
)
# Who is building does not change the wheel either.
_CREDENTIAL_OPTION = re.compile(
    r"--(\w*header|(repo|action|host_action)_env=\w*(TOKEN|SECRET|PASSWORD|_KEY))=", re.IGNORECASE
)


def check_request(request: Request) -> None:
    """Contradictions that need no facts, so that they are named before anything is probed."""
    if request.quick and request.cuda:
        raise Refused(
            "--quick cannot be combined with --cuda: it recompiles CPU kernels only, and they stay off "
            "wherever a GPU is visible, so that no op is pulled off the GPU.",
            "Use `tfbuild wheel --cuda` for a GPU that stock lacks; `tfbuild detect` says whether it does.",
        )
    if request.cuda and request.package == "lite":
        raise Refused("TensorFlow Lite has no CUDA support.", "Leave out --cuda or --package lite.")
    if request.quick and request.kernels == "none":
        raise UsageError("--kernels none leaves nothing in a quick wheel.", "Leave out one of the two.")
    if request.quick:
        bazel_only = ("source", "deps", "bazel", "bazel_args", "name", "remote_cache", "remote_executor")
        given = [name for name in bazel_only if getattr(request, name)]
        if request.package == "lite":
            given.append("package lite")
        if given:
            option = given[0].replace("_", "-").replace("-args", "-arg")
            raise UsageError(
                f"--{option} has no meaning with --quick, which builds on a finished wheel.", "Leave it out."
            )
    if request.image and request.base_image:
        raise UsageError("--image is used as it is, so it has no --base-image.", "Give one of them.")
    if (request.image or request.base_image) and request.runner == "host":
        raise UsageError("--runner host uses no image.", "Leave out --runner host or the image.")
    if request.name and not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", request.name, re.ASCII):
        raise UsageError(f"'{request.name}' is not a package name.", "Use letters, digits, '-', '_' and '.'.")
    if request.glibc and not re.fullmatch(r"2\.\d+", request.glibc):
        raise UsageError(
            f"'{request.glibc}' is not a glibc version.", "Write it like 2.28; `ldd --version` shows it."
        )


def make_plan(request: Request, facts: Facts, digest: str | None = None) -> Plan:
    """`digest` keeps the key of a plan made from the recipe when its release's own tree refines it."""
    check_request(request)
    remarks = Remarks()
    release.check(facts.release, facts.recipe, facts.python.version, facts.tree, remarks)
    cpus = cpu_flags.target_cpus(facts.targets, facts.recipe, remarks)
    arch = next(iter(cpus.values())).arch
    own = user_flags.vet(request, arch, remarks)
    hermetic = not request.quick and (
        facts.tree.hermetic_compiler if facts.tree else bool(facts.recipe.hermetic_clang)
    )
    hermetic = hermetic and "--config=clang_local" not in own.bazel_args
    compiler = (
        Compiler("clang", facts.recipe.hermetic_clang or 18, "", "") if hermetic else facts.toolchain.compiler
    )
    if request.quick:
        feasibility.check_quick(facts, cpus)
        feature_sets = [set(cpu.features) for cpu in cpus.values()]
    else:
        feature_sets = [cpu_flags.shared_features(cpus, compiler, remarks)]
    distinct = {_variant(arch, present, compiler, own, facts, remarks) for present in feature_sets}
    variants = tuple(sorted(distinct, key=lambda variant: (-len(variant.features), variant.features)))
    glibc = (facts.recipe.hermetic_glibc or "2.27") if hermetic else facts.toolchain.glibc
    feasibility.check(request, facts, arch, glibc, hermetic, remarks)
    jobs = resources.jobs(request, facts, remarks)
    name = request.name or DEFAULT_NAMES[request.kind]
    image = facts.toolchain.image
    inputs: dict[str, object] = {
        "kind": request.kind,
        "name": name,
        "release": facts.release,
        "arch": arch,
        "copts": [variant.copts for variant in variants],
        "compiler": str(compiler),
        "system": image.tag if image else f"glibc {glibc}",
    }
    draft = Plan(
        digest="", kind=request.kind, name=name, release=facts.release, arch=arch, variants=variants,
        compiler=str(compiler) + " (hermetic)" * hermetic, jobs=jobs, work="", root="",
        reasons=remarks.reasons, notes=(), warnings=(), blockers=(), request=request, facts=facts,
    )  # fmt: skip
    if facts.against:
        inputs["against"] = facts.against.sha256
    if request.quick:
        plan = _placed(draft, files.digest_of(inputs | {"kernels": [facts.kernel_sources, request.kernels]}))
    else:
        plan = _with_bazel_build(draft, inputs, digest, own, compiler, hermetic, remarks)
    notes, warnings = (tuple(dict.fromkeys(texts)) for texts in (remarks.notes, remarks.warnings))
    return replace(plan, notes=notes, warnings=warnings, blockers=tuple(remarks.blockers))


def _variant(
    arch: str, present: set[str], compiler: Compiler, own: UserFlags, facts: Facts, remarks: Remarks
) -> Variant:
    present = present - set(own.unwanted)
    if facts.tree and "avx512-qint8" in facts.tree.unpatchable and "avx512f" in present:
        remarks.warnings.append(
            "This tree's FixedPoint.h cannot be patched for AVX-512, so the build stays at AVX2."
        )
        present = {name for name in present if not name.startswith("avx512")}
    variant = cpu_flags.variant(arch, present, compiler, remarks)
    if missing := set(own.wanted) - set(variant.features):
        raise Refused(
            f"--copt asks for {features.titles(arch, missing)}, which the target or the compiler lacks.",
            "Leave it out, or name the machine that has it with --target.",
        )
    return replace(variant, copts=(*variant.copts, *remarks.because("given with --copt", *own.copts)))


def _as_key(option: str) -> str:
    """Gives a Bazel option as the digest takes it: whole, apart from credentials."""
    return text.redact(option) if _CREDENTIAL_OPTION.match(option) else text.without_url_credentials(option)


def _placed(plan: Plan, digest: str) -> Plan:
    work = f"{plan.facts.home}/work/{digest[:16]}"
    return replace(
        plan, digest=digest, work=work, root=CONTAINER_ROOT if plan.facts.engine.is_container else work
    )


def _with_bazel_build(
    plan: Plan,
    inputs: dict[str, object],
    digest: str | None,
    own: UserFlags,
    compiler: Compiler,
    hermetic: bool,
    remarks: Remarks,
) -> Plan:
    request, facts = plan.request, plan.facts
    assert facts.bazel
    _note_sources(request, facts, remarks)
    _note_kernels(plan, remarks)
    bazel_options.check_user_configs(own.bazel_args, facts)
    target = bazel_options.wheel_target(request, facts, remarks)
    options = bazel_options.options(request, facts, plan.arch, plan.variants[0], compiler, plan.name, remarks)
    # The user's configs go first, so that none of them undoes the CUDA settings; their other options go last.
    given = remarks.because("given with --bazel-arg", *own.bazel_args)
    configs = [argument for argument in given if argument.startswith("--config=")]
    options = configs + options + [argument for argument in given if argument not in configs]
    cuda = facts.cuda
    inputs |= {
        "source": facts.tree.identity if facts.tree else facts.recipe.releases.get(facts.release),
        "deps": facts.deps,
        "patches": [repr(recipes.build_table().patch[name]) for name in facts.patches],
        "bazel": facts.bazel.version,
        "python": facts.python.version,
        "options": [_as_key(option) for option in options if not _NEUTRAL_OPTION.match(option)],
        "cuda": cuda and [cuda.version, cuda.cudnn, cuda.capabilities],
    }
    plan = _placed(plan, digest or files.digest_of(inputs))
    answers = configure.answers(facts, hermetic, remarks)
    command = [*steps.bazel_command(request, facts, plan.root, options, plan.jobs, remarks), target]
    packaging, wheel_folder = steps.packaging_steps(facts, plan.root, target, plan.name)
    return replace(
        plan,
        configure=answers,
        bazel=tuple(command),
        steps=(
            *steps.patch_steps(facts, plan.root, remarks),
            *steps.build_steps(facts, plan.root, answers, command),
            *packaging,
        ),
        scripts=steps.scripts(request, facts),
        mounts=tuple(steps.mounts(request, facts, plan.root)),
        wheel_folder=wheel_folder,
    )


def _note_sources(request: Request, facts: Facts, remarks: Remarks) -> None:
    assert facts.bazel
    if facts.tree is None:
        remarks.notes.append(
            "This plan rests on the recipe alone. The tree's own .bazelversion and .bazelrc overrule it at build time."
        )
        if not facts.recipe.releases.get(facts.release):
            remarks.warnings.append(
                f"No checksum is known for the {facts.release} archive. The first one seen is pinned."
            )
    asked = facts.tree.bazel if facts.tree and facts.tree.bazel else facts.recipe.bazel
    if facts.bazel.version.split(".")[0] != asked.split(".")[0]:
        remarks.warnings.append(f"The source asks for Bazel {asked}; {facts.bazel.version} may not build it.")
    elif facts.bazel.version != asked:
        remarks.notes.append(f"The source asks for Bazel {asked}; --bazel gives {facts.bazel.version}.")
    remarks.notes += facts.cuda.notes if facts.cuda else ()


def _note_kernels(plan: Plan, remarks: Remarks) -> None:
    if plan.has_add_on:
        remarks.notes.append(
            "Most of the gain comes from the fast kernels, for convolutions, matrix products, normalisation and math. "
            "They are built against this wheel afterwards, as an add-on. Where stock runs, `tfbuild wheel --quick` "
            "gives them in minutes, with no full build."
        )
    elif plan.request.kernels == "all":
        remarks.warnings.append(
            "--kernels all has no effect: Lite wheels, CUDA wheels and releases before 2.16 get no fast kernels."
        )
