from typing import TYPE_CHECKING, Any

import click

from tfbuild.cli import options

if TYPE_CHECKING:
    from tfbuild.builders.kernels.selection import Selection
    from tfbuild.cache.choice import Choice

_SHOWN_OTHERS = 8


@click.command("install", cls=options.Command)
@click.argument("filename", required=False, metavar="[WHEEL-NAME]")
@options.needs
@click.option("--fallback", type=options.choice("stock"), help="Install stock if no cached wheel fits.")
@click.option("--no-check", is_flag=True, help="Leave out the checks that run the wheel.")
@click.option(
    "--check-only", is_flag=True, help="Install nothing; check installed kernels that were built unchecked."
)
@options.dry_run
@options.as_json
def command(
    cache: str | None,
    fallback: str | None,
    no_check: bool,
    check_only: bool,
    dry_run: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Install the best cached wheel for this machine.

    If anything fails, the environment is put back as it was.

    \b
    Examples:
      tfbuild install --python .venv
      tfbuild install --cache https://wheels.example.com --fallback stock
    """
    from tfbuild.cache import locations
    from tfbuild.cli import output, parsing
    from tfbuild.pipeline import installing
    from tfbuild.wheels import known_faults

    if check_only:
        if no_check or dry_run or fallback or values["filename"] or values["target"]:
            raise click.UsageError(
                "--check-only checks what is installed, on this machine. Give it only --python."
            )
        _show_check(installing.check_installed(parsing.needs(values)), as_json)
        return
    store = locations.open_store(cache)
    outcome = installing.install_best(
        store, parsing.needs(values), fallback=bool(fallback), dry_run=dry_run, check=not no_check
    )
    found, change = outcome.choice, outcome.change
    reason = found.reason if found.entry else f"Falling back to stock: {found.reason}."
    if as_json:
        changes = {
            "removed": change.remove,
            "added": change.add,
            "changed": not (dry_run or change.is_installed),
        }
        chosen = {"wheel": found.entry and found.entry.filename, "reason": reason, "others": found.others}
        more = {
            "add_on": found.add_on and found.add_on.filename,
            "faults": found.entry and known_faults.describe(found.entry.manifest),
            "python": outcome.python.path,
        }
        output.as_json(chosen | changes | more)
        return
    output.paragraph(reason)
    _show_others(found)
    if change.remove:
        output.line(f"{'Would remove' if dry_run else 'Removed'}: {', '.join(change.remove)}")
    verb = "Already installed" if change.is_installed else "Would install" if dry_run else "Installed"
    output.line(f"{verb} for {outcome.python.path}:", "bold")
    for name in [*(entry.filename for entry in (found.entry, found.add_on) if entry), *change.add]:
        output.line(name)


def _show_check(chosen: "Selection | None", as_json: bool) -> None:
    from tfbuild.cli import output

    if as_json:
        output.as_json({"changed": chosen is not None, "kernels": chosen.results if chosen else ()})
    else:
        output.line("Checked." if chosen else "No installed kernels await a check on this machine.")


def _show_others(found: "Choice") -> None:
    from tfbuild.cli import output

    output.bullets((f"Not {other.filename}: {other.why}." for other in found.others[:_SHOWN_OTHERS]), "dim")
    if len(found.others) > _SHOWN_OTHERS:
        output.bullets([f"And {len(found.others) - _SHOWN_OTHERS} more, which --json lists."], "dim")
