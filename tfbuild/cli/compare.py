from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tfbuild.cli import options

if TYPE_CHECKING:
    from tfbuild.bench.model import Comparison

_BUDGET = 60
_DEFAULT_RUN_BUDGET = 30  # Where nothing is named, so that a first run takes about two minutes.

verbose_option = click.option(
    "--verbose", is_flag=True, help="Also show each case, both sides' speeds, start-up times and memory."
)


@click.command("compare", cls=options.Command)
@click.argument("wheels", nargs=-1, metavar="[WHEEL|stock]...", type=click.Path())
@options.workload(multiple=True)
@options.timing
@options.package
@click.option(
    "--precision",
    type=options.choice("float32", "bfloat16", "float16"),
    default="float32",
    help="For every side.",
)
@click.option(
    "--device",
    type=options.choice("auto", "cpu", "gpu"),
    default="auto",
    help="auto is the GPU for a CUDA wheel.",
)
@click.option("--profile", is_flag=True, help="Show the time per op, and the share in tfbuild's kernels.")
@verbose_option
@options.reporting
@click.pass_context
def command(ctx: click.Context, /, wheels: tuple[str, ...], workload: tuple[str, ...], **values: Any) -> None:
    """Benchmark wheels against stock.

    Without a wheel, it takes the last one built. Each workload gets at least three rounds, and more
    until its interval is tight or the budget is spent: 60s, or 30s for the default workloads.

    \b
    Examples:
      tfbuild compare --html report.html
      tfbuild compare a.whl b.whl --workload lstm --fail-below 1.1
      tfbuild compare --script 'train.py --epochs 1' --with pandas
    """
    from tfbuild.cli import parsing
    from tfbuild.pipeline import building, comparing

    budget = _BUDGET if workload or values["model"] or values["script"] else _DEFAULT_RUN_BUDGET
    comparison = comparing.compare(
        wheels or [str(building.last_built())], workload, *parsing.timing(values, budget)
    )
    _save(comparison)
    ctx.exit(
        present(
            comparison,
            values["as_json"],
            values["markdown"],
            values["html"],
            values["fail_below"],
            values["verbose"],
        )
    )


def _save(comparison: "Comparison") -> None:
    from tfbuild import events
    from tfbuild.pipeline import comparing

    events.note(f"Saved for `tfbuild report` as {comparing.save(comparison)}")


def run_default(wheel: Path, python: str | None) -> "Comparison":
    from tfbuild.bench.model import Options
    from tfbuild.pipeline import comparing

    comparison = comparing.compare(
        [str(wheel)], (), Options(budget=_DEFAULT_RUN_BUDGET), comparing.Stage(python)
    )
    _save(comparison)
    return comparison


def present(
    comparison: "Comparison",
    as_json: bool,
    markdown: bool,
    html: Path | None,
    fail_below: float | None,
    verbose: bool = False,
) -> int:
    from tfbuild import events, files
    from tfbuild.bench import report
    from tfbuild.cli import output

    if as_json:
        output.as_json(comparison)
    elif markdown:
        output.raw(output.safe(report.markdown(comparison)))
    else:
        show(comparison, verbose)
    if html:
        files.write(html, report.html(comparison))
        events.note(f"Wrote {html}")
    return exit_status(comparison, fail_below)


def exit_status(comparison: "Comparison", fail_below: float | None) -> int:
    """That stock cannot run is a result. That a candidate cannot, or computes something else, is a failure."""
    from tfbuild.bench import conclusion
    from tfbuild.cli import output
    from tfbuild.errors import TfbuildError

    faults = []
    for result in (result for result in comparison.results if result.case is None):
        subject = f"{result.candidate} in {result.workload} {result.mode}"
        if result.outputs_agree is False:
            faults.append(f"{subject}: {conclusion.difference(result)}.")
        elif result.ratio is None and result.is_failure:
            faults.append(f"{result.workload} {result.mode}: {result.detail}")
        elif result.ratio is not None and fail_below and result.ratio < fail_below:
            faults.append(f"{subject}: {result.ratio:.2f}x is below {fail_below:g}x.")
    if faults:
        output.error(TfbuildError("\n".join(faults)))
    return int(bool(faults))


def show(comparison: "Comparison", verbose: bool = False) -> None:
    from tfbuild.cli import comparison_view

    comparison_view.show(comparison, verbose)
