"""From the values of options to the library's own types."""

from typing import TYPE_CHECKING, Any

from tfbuild.errors import UsageError
from tfbuild.units import parse_duration, parse_size

if TYPE_CHECKING:
    from tfbuild.bench.model import Options
    from tfbuild.pipeline.comparing import Stage
    from tfbuild.pipeline.installing import Needs
    from tfbuild.plan.model import Request


def request(values: dict[str, Any]) -> "Request":
    from tfbuild.plan.model import Request

    details = [name for name in ("cuda_arch", "cuda_version", "cuda_toolkit") if values[name]]
    if values["cuda"] is False and details:
        raise UsageError(
            f"--{details[0].replace('_', '-')} asks for CUDA, which is turned off.",
            "Leave out one of the two.",
        )
    plurals = {"target": "targets", "copt": "copts", "bazel_arg": "bazel_args"}
    given = {plurals.get(name, name): value for name, value in values.items() if value is not None}
    for name in given.keys() & {"memory", "disk"}:
        given[name] = parse_size(given[name])
    return Request(**given)


def timing(values: dict[str, Any], default_budget: float) -> tuple["Options", "Stage"]:
    from tfbuild.bench.model import Options
    from tfbuild.pipeline.comparing import Stage

    own = {
        name: value
        for name, value in values.items()
        if name in Options.__struct_fields__ and value is not None
    }
    own["budget"] = parse_duration(own["budget"]) if "budget" in own else default_budget
    return Options(**own), Stage(
        values["python"], values["tf"], values.get("package") or "tensorflow", values["companions"]
    )


def needs(values: dict[str, Any]) -> "Needs":
    from tfbuild.pipeline.installing import Needs

    return Needs(
        values["target"],
        values["glibc"],
        values["python"],
        values["tf"],
        values["package"],
        values["filename"],
    )
