from pathlib import Path

import click

from tfbuild.cli import compare, options


@click.command("report", cls=options.Command)
@click.argument("file", type=options.PATH, required=False)
@compare.verbose_option
@options.reporting
@click.pass_context
def command(
    ctx: click.Context,
    /,
    file: Path | None,
    verbose: bool,
    as_json: bool,
    markdown: bool,
    html: Path | None,
    fail_below: float | None,
) -> None:
    """Show a saved comparison again.

    FILE is what `compare --json` printed. Without it, the last comparison is shown.

    \b
    Example:
      tfbuild report --html report.html
    """
    from tfbuild.pipeline import comparing

    ctx.exit(compare.present(comparing.load(file), as_json, markdown, html, fail_below, verbose))
