from pathlib import Path
from typing import Any

import click

from tfbuild.cli import compare, options

_BUDGET = 120


@click.command("tune", cls=options.Command)
@click.argument("wheel", required=False, metavar="[WHEEL|stock]", type=click.Path())
@options.workload(multiple=False)
@options.timing
@click.option("--allow-bf16", is_flag=True, help="Also try bfloat16, which lowers precision.")
@click.option(
    "--export", type=options.PATH, metavar="DIR", help="With --model: also write a frozen SavedModel."
)
@click.option("--settings", "file", type=options.PATH, metavar="FILE", help="Keep the settings in this file.")
@options.as_json
def command(
    wheel: str | None,
    workload: str | None,
    allow_bf16: bool,
    export: Path | None,
    file: Path | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Find the fastest run-time settings, for `tfbuild run`.

    It tries oneDNN, allocators, thread pools and XLA. The search and the fresh runs that confirm
    its winner each get the budget (120s). Without a wheel, it tunes your environment's kernels
    if it has them, and else stock.

    \b
    Examples:
      tfbuild tune --script train.py
      tfbuild tune --model saved_model --allow-bf16 --export frozen
    """
    import msgspec

    from tfbuild.cli import output, parsing
    from tfbuild.pipeline import tuning

    found = tuning.tune(
        wheel, workload, *parsing.timing(values, _BUDGET), allow_bf16=allow_bf16, export=export, output=file
    )
    tuned = found.tuned
    if as_json:
        exported = export and {"path": export.absolute(), "error": found.export_error}
        results = found.confirmation.results if found.confirmation else ()
        output.as_json(msgspec.to_builtins(tuned) | {"results": results, "export": exported})
        return
    if found.confirmation:
        compare.show(found.confirmation)
    if tuned.interval:
        moved = (
            "The outputs were not compared."
            if tuned.error is None
            else f"Largest relative error: {tuned.error:.1e}."
        )
        low, high = tuned.interval
        output.paragraph(
            f"Saved: {tuned.settings}. {tuned.ratio:.2f}x ({low:.2f}-{high:.2f}) in fresh runs. {moved}",
            "bold",
        )
        option = f" --settings {file}" if file else ""
        output.line(f"Use them with: tfbuild run{option} -- python your_program.py")
    else:
        output.paragraph("No setting beats the defaults here.", "bold")
    if export:
        output.paragraph(
            f"Wrote {export}. Its outputs are within {found.export_error:.1e} of the original's size."
        )
