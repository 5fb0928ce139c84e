import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tfbuild.cli import options

if TYPE_CHECKING:
    from tfbuild.cache.store import Store

_wheel_name = click.argument("filename", required=False, metavar="[WHEEL-NAME]")


@click.group("cache", cls=options.Group)
def command() -> None:
    """Work with the local wheel cache, or a team's.

    \b
    Example:
      tfbuild cache list --cache s3://team/wheels
    """


def _open(location: str | None) -> "Store":
    from tfbuild.cache import locations

    return locations.open_store(location)


@command.command("list")
@options.cache
@options.as_json
def list_wheels(cache: str | None, as_json: bool) -> None:
    """List the wheels, and what each needs.

    \b
    Example:
      tfbuild cache list --cache /mnt/team/wheels
    """
    from tfbuild.cli import output
    from tfbuild.units import show_size
    from tfbuild.wheels import fit, known_faults

    store = _open(cache)
    listing = store.listing()
    if as_json:
        output.as_json(listing)
        return
    for entry in listing.wheels:
        output.line(entry.filename, "bold")
        day = time.strftime("%Y-%m-%d", time.gmtime(entry.created))
        output.bullets([f"{day}, {show_size(entry.size)}. Needs {fit.needs(entry.manifest)}."])
        output.bullets([f"Yanked: {entry.yanked}"] if entry.yanked is not None else [], "yellow")
        output.bullets(filter(None, [known_faults.describe(entry.manifest)]), "yellow")
    output.bullets(listing.damaged, "red")
    output.line(f"{len(listing.wheels)} in {store.location}", "dim")


@command.command()
@click.argument("wheels", nargs=-1, type=options.PATH, metavar="[WHEEL]...")
@options.cache
@options.as_json
def push(wheels: tuple[Path, ...], cache: str | None, as_json: bool) -> None:
    """Publish wheels. Default: the last one built.

    A full wheel and its add-on go together.

    \b
    Example:
      TFBUILD_TOKEN=... tfbuild cache push --cache https://wheels.example.com
    """
    from tfbuild.cli import output
    from tfbuild.pipeline import building, pairing, sharing

    store = _open(cache)
    halves = (half for wheel in wheels or [building.last_built()] for half in pairing.to_share(wheel))
    pushed = [sharing.push(store, wheel) for wheel in dict.fromkeys(map(Path.absolute, halves))]
    if as_json:
        output.as_json(
            {"wheels": [{"filename": e.filename, "sha256": e.sha256, "new": is_new} for e, is_new in pushed]}
        )
    for entry, is_new in () if as_json else pushed:
        output.line(f"{'Pushed' if is_new else 'Already there'}: {entry.filename}")


@command.command()
@_wheel_name
@options.needs
@click.option(
    "--output",
    "folder",
    type=options.PATH,
    metavar="DIR",
    help="Put it in this folder instead of the local cache.",
)
@options.as_json
def pull(cache: str | None, folder: Path | None, as_json: bool, **values: Any) -> None:
    """Fetch a wheel. Default: the best for this machine.

    \b
    Example:
      tfbuild cache pull --cache s3://team/wheels --output wheels
    """
    from tfbuild.cli import output, parsing
    from tfbuild.pipeline import installing, sharing

    store = _open(cache)
    offer = installing.select(store, parsing.needs(values))
    path = sharing.pull(store, offer.entry, folder)
    add_on = sharing.pull(store, offer.add_on, folder) if offer.add_on else None
    if as_json:
        output.as_json({"wheel": path, "sha256": offer.entry.sha256, "add_on": add_on})
        return
    output.line(str(path))
    if add_on:
        output.line(str(add_on))


@command.command()
@_wheel_name
@options.needs
@options.as_json
def pin(cache: str | None, as_json: bool, **values: Any) -> None:
    """Print the exact requirement, with its hash.

    Without it, a project's next `uv sync` or `pip install -r` puts stock back.

    \b
    Examples:
      tfbuild cache pin >> requirements.txt
      tfbuild cache pin | uv add -r -
    """
    from tfbuild.cli import output, parsing
    from tfbuild.machine import pythons
    from tfbuild.pipeline import installing

    store = _open(cache)
    offer = installing.select(store, parsing.needs(values))
    entry, add_on = offer.entry, offer.add_on
    lines = installing.pinned(store, entry, add_on, pythons.chosen(values["python"]))
    if as_json:
        names = {"wheel": entry.filename, "add_on": add_on and add_on.filename}
        output.as_json(names | {"sha256": entry.sha256, "requirements": lines})
    else:
        output.raw("".join(f"{output.safe(line)}\n" for line in lines))


@command.command()
@options.cache
@click.option("--older-than", metavar="TIME", help="Remove wheels older than this, such as 90d.")
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    metavar="N",
    help="Keep the newest N for each release, Python and target.",
)
@click.option("--max-size", metavar="SIZE", help="Remove the oldest until the rest fit, such as 20G.")
@options.dry_run
@options.as_json
def prune(
    cache: str | None,
    older_than: str | None,
    keep: int | None,
    max_size: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove old wheels. Lock files that name them break.

    \b
    Example:
      tfbuild cache prune --keep 2 --older-than 180d --dry-run
    """
    from tfbuild.cache import pruning
    from tfbuild.cli import output
    from tfbuild.pipeline import sharing
    from tfbuild.units import parse_duration, parse_size, show_size

    if older_than is None and keep is None and max_size is None:
        raise click.UsageError("Say what to remove: --older-than, --keep or --max-size.")
    if older_than and not older_than[-1].isalpha():
        raise click.UsageError(f"--older-than needs a unit, such as {older_than}d.")
    age, size = parse_duration(older_than) if older_than else None, parse_size(max_size) if max_size else None
    store = _open(cache)
    doomed = pruning.doomed(sharing.entries(store), time.time(), age, keep, size)
    for entry in () if dry_run else doomed:
        store.remove(entry.filename)
    if as_json:
        output.as_json({"removed": [entry.filename for entry in doomed], "dry_run": dry_run})
        return
    for entry in doomed:
        output.line(entry.filename)
    output.line(
        f"{'Would remove' if dry_run else 'Removed'} {len(doomed)}, {show_size(sum(entry.size for entry in doomed))}."
    )


@command.command()
@click.argument("filename", metavar="WHEEL-NAME")
@options.cache
@click.option(
    "--reason", default="no reason given", metavar="TEXT", help="Shown to whoever would have got it."
)
@click.option("--undo", is_flag=True, help="Offer the wheel again.")
def yank(filename: str, cache: str | None, reason: str, undo: bool) -> None:
    """Withdraw a wheel from selection. Its URL keeps working.

    \b
    Example:
      tfbuild cache yank tensorflow-2.20.0+x86.64.v4...whl --reason 'wrong casts'
    """
    from tfbuild.cli import output

    _open(cache).yank(Path(filename).name, None if undo else reason)
    output.line(f"{'Offered again' if undo else 'Yanked'}: {Path(filename).name}")


@command.command("index-url")
@options.cache
@options.target
def index_url(cache: str | None, target: tuple[str, ...], glibc: str | None) -> None:
    """Print the URL of the package index for this machine.

    \b
    Example:
      pip install --extra-index-url "$(tfbuild cache index-url)" tensorflow
    """
    from tfbuild.cache import target_key
    from tfbuild.cli import output
    from tfbuild.machine import described

    if not (cache or "").lower().startswith(("http://", "https://")):
        raise click.UsageError(
            "An index needs a server: give --cache its http(s):// URL. `tfbuild cache serve` starts one."
        )
    if len(target) > 1:
        raise click.UsageError("An index is for one machine. Give --target the least capable of them.")
    output.line(
        f"{_open(cache).location}/t/{target_key.encode(described.machines(target, glibc, gpus=True)[0])}/simple/"
    )


@command.command()
@options.cache
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    default=8080,
    show_default=True,
    type=click.IntRange(0, 65535),
    metavar="N",
    help="0 takes a free one.",
)
@click.option("--max-upload", default="2G", show_default=True, metavar="SIZE", help="Refuse larger wheels.")
def serve(cache: str | None, host: str, port: int, max_upload: str) -> None:
    """Serve a folder or S3 as a cache, an index and a page.

    Uploads need the token in TFBUILD_TOKEN. With TFBUILD_READ_TOKEN set, reads need that one or the other.

    \b
    Example:
      TFBUILD_TOKEN=... tfbuild cache serve --cache /srv/wheels
    """
    from tfbuild import events
    from tfbuild.cache import serving
    from tfbuild.cache.blob_store import BlobStore
    from tfbuild.cli import output
    from tfbuild.units import parse_size

    store = _open(cache)
    if not isinstance(store, BlobStore):
        raise click.UsageError("A server serves a folder or s3://, not another server. Give it --cache.")
    write, read = (
        os.environ.get(name, "").strip() or None for name in ("TFBUILD_TOKEN", "TFBUILD_READ_TOKEN")
    )
    if write is None:
        events.note("TFBUILD_TOKEN is not set, so uploads are refused.")
    if host not in ("127.0.0.1", "localhost", "::1"):
        events.warn("The server speaks plain HTTP. Put it behind TLS before tokens cross a network.")
    try:
        serving.serve(
            store,
            (host, port),
            (write, read),
            parse_size(max_upload),
            lambda url: output.line(f"Serving {store.location} at {url}"),
        )
    except KeyboardInterrupt:
        events.note("Stopped.")
