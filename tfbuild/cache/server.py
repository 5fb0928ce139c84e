"""The WSGI application of `tfbuild cache serve`. It reads uploaded wheels, and never runs them."""

import hashlib
import hmac
import re
import shlex
import tempfile
import threading
import time
from pathlib import Path

import flask
import msgspec
from flask import Response, request
from werkzeug.exceptions import HTTPException

from tfbuild import files, pages, records
from tfbuild.cache import choice, index, store, target_key
from tfbuild.cache.blob_store import BlobStore, file_key
from tfbuild.cache.store import Conflict, Entry, Listing, Missing, Speedup
from tfbuild.errors import CacheError, TfbuildError
from tfbuild.records import Record
from tfbuild.units import show_size
from tfbuild.wheels import fit, known_faults

_LISTING_SECONDS = 2  # How long a change made behind the server's back may go unseen.
_SHOWN_WHEELS = 200
_STATUSES: dict[type, int] = {Missing: 404, Conflict: 409, CacheError: 503}
_MAX_SMALL_BODY = 1 << 16


class Access(Record, frozen=True):
    write_token: str | None  # None refuses all uploads.
    read_token: str | None  # None lets anyone read.
    max_upload: int


class _Listings:
    """One listing at a time, shared by all requests."""

    def __init__(self, cache: BlobStore) -> None:
        self._cache, self._lock = cache, threading.Lock()
        self._listing, self._expires = Listing(()), 0.0

    def get(self) -> Listing:
        with self._lock:
            if time.monotonic() > self._expires:
                self._listing = Listing(())  # Or two listings would be in memory at once.
                self._listing, self._expires = self._cache.listing(), time.monotonic() + _LISTING_SECONDS
            return self._listing

    def forget(self) -> None:
        with self._lock:
            self._expires = 0


def _plain(message: str, status: int = 200) -> Response:
    return Response(message + "\n", status, mimetype="text/plain")


def _holds(token: str | None) -> bool:
    """Tokens are hashed first, so that the time of the comparison does not tell their length either."""
    given = request.authorization
    offered = (given.token or given.password or given.username or "") if given else ""
    digests = [hashlib.sha256(value.encode(errors="replace")).digest() for value in (offered, token or "")]
    return hmac.compare_digest(*digests) and bool(token)


def _guard(app: flask.Flask, access: Access, listings: _Listings) -> None:
    @app.before_request
    def authorise() -> Response | None:
        is_read = request.method in ("GET", "HEAD")
        if request.endpoint == "health" or (is_read and not access.read_token):
            return None
        if not is_read and not access.write_token:
            return _plain("This server takes no uploads: it was started without a token.", 403)
        if _holds(access.write_token) or (is_read and _holds(access.read_token)):
            return None
        refusal = _plain("The token is missing or wrong.", 401)
        refusal.headers["WWW-Authenticate"] = 'Basic realm="tfbuild"'
        return refusal

    @app.after_request
    def finish(response: Response) -> Response:
        if request.method in ("PUT", "DELETE") and response.status_code < 300:
            listings.forget()
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    @app.errorhandler(TfbuildError)
    def expected(error: TfbuildError) -> Response:
        status = _STATUSES.get(type(error), 400)
        return _plain(f"{error.message} {error.hint}".strip(), status)

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> Response:
        return _plain(error.description or error.name, error.code or 500)


def _name(filename: str) -> str:
    if not re.fullmatch(store.FILENAME, filename):
        flask.abort(404, "That is not the name of a wheel.")
    return filename


def _entry(cache: BlobStore, filename: str) -> Entry:
    return cache.entry(_name(filename)) or flask.abort(404, f"There is no {filename}.")


def _reading(app: flask.Flask, cache: BlobStore, listings: _Listings) -> None:
    @app.get("/health")
    def health() -> Response:
        cache.entry("health.whl")
        return _plain("ok")

    @app.get("/")
    def page() -> str:
        listing = listings.get()
        return pages.render(
            "cache", "wheels.html", wheels=listing.wheels[: -_SHOWN_WHEELS - 1 : -1], total=len(listing.wheels),
            damaged=listing.damaged, url=request.url_root.rstrip("/"), needs=fit.needs, faults=known_faults.describe,
            size=show_size, quoted=shlex.quote,
            day=lambda seconds: time.strftime("%Y-%m-%d", time.gmtime(seconds)),
        )  # fmt: skip

    @app.get("/api/wheels")
    def wheels() -> Response:
        listing = listings.get()
        if "add_ons" not in request.args:  # tfbuild 0.1 would install a full wheel's add-on beside stock.
            plain = tuple(entry for entry in listing.wheels if entry.manifest.against is None)
            listing = msgspec.structs.replace(listing, wheels=plain)
        return Response(msgspec.json.encode(listing), mimetype="application/json")

    @app.get("/t/<target>/simple/")
    @app.get("/t/<target>/simple/<project>/")
    def simple(target: str, project: str | None = None) -> Response:
        entries = choice.offered(listings.get().wheels, target_key.decode(target))
        kind = request.accept_mimetypes.best_match(["text/html", index.HTML, index.JSON]) or "text/html"
        if project is None:
            body = index.projects(entries, kind == index.JSON)
        else:
            name = re.sub(r"[-_.]+", "-", project).lower()
            own = [entry for entry in entries if index.project_of(entry) == name]
            body = (
                index.project(name, own, kind == index.JSON)
                if own
                else flask.abort(404, "No such wheel runs there.")
            )
        return Response(body, content_type=kind, headers={"Vary": "Accept", "Cache-Control": "no-cache"})

    @app.get("/files/<filename>")
    def download(filename: str) -> Response:
        entry = _entry(cache, filename.removesuffix(".metadata"))
        if filename.endswith(".metadata"):
            return Response(
                cache.blobs.read(f"{file_key(entry)}.metadata") or flask.abort(404), mimetype="text/plain"
            )
        wanted = request.range and request.range.range_for_length(entry.size)
        if request.range and not wanted:
            flask.abort(416)
        start, stop = wanted or (0, entry.size)
        actual_start, size, body = cache.opener(entry)(start)
        if (actual_start, size) != (start, entry.size):
            raise Missing(f"The stored {filename} is damaged.", "Push it again, or yank it.")
        headers = {"Accept-Ranges": "bytes", "Content-Length": str(stop - start), "ETag": f'"{entry.sha256}"'}
        headers |= {"Content-Range": f"bytes {start}-{stop - 1}/{entry.size}"} if wanted else {}
        return Response(
            files.at_most(body, stop - start),
            206 if wanted else 200,
            headers,
            mimetype="application/octet-stream",
        )


def _writing(app: flask.Flask, cache: BlobStore, access: Access, spool: Path) -> None:
    checking = threading.Semaphore(2)  # A wheel's table of contents can take tens of megabytes.

    def admit(filename: str, size: int | None) -> None:
        if size is None:
            flask.abort(411, "An upload needs a Content-Length.")
        if size > access.max_upload:
            flask.abort(
                413, f"The wheel is larger than this server's limit of {show_size(access.max_upload)}."
            )
        stored = cache.entry(_name(filename))
        if stored and stored.sha256 != request.args.get("sha256", stored.sha256):
            raise Conflict(
                f"It already holds other bytes under the name {filename}.", "Entries never change."
            )

    def small_body() -> bytes:
        request.max_content_length = _MAX_SMALL_BODY
        return request.get_data()

    @app.post("/api/wheels/<filename>/offer")
    def offer(filename: str) -> Response:
        admit(filename, request.args.get("size", type=int))
        return _plain("Go ahead.")

    @app.put("/api/wheels/<filename>")
    def upload(filename: str) -> Response:
        admit(filename, request.content_length)
        with tempfile.TemporaryDirectory(dir=spool) as folder:
            wheel = Path(folder, filename)
            with wheel.open("wb") as file:
                while chunk := request.stream.read(1 << 18):
                    file.write(chunk)
            with checking:
                entry = store.describe(wheel)
                if entry.sha256 != request.args.get("sha256", entry.sha256):
                    flask.abort(400, "The upload does not have the SHA-256 that was announced.")
                return _plain("Stored.", 201) if cache.push(wheel, entry) else _plain("It was there already.")

    @app.delete("/api/wheels/<filename>")
    def remove(filename: str) -> Response:
        cache.remove(_name(filename))
        return _plain("Removed.")

    @app.route("/api/wheels/<filename>/yank", methods=["PUT", "DELETE"])
    def yank(filename: str) -> Response:
        cache.yank(
            _name(filename), small_body().decode(errors="replace") if request.method == "PUT" else None
        )
        return _plain("Done.")

    @app.put("/api/wheels/<filename>/speedups")
    def record(filename: str) -> Response:
        cache.record(
            _name(filename), records.from_json(small_body(), tuple[Speedup, ...], "The list of speed-ups")
        )
        return _plain("Done.")


def application(cache: BlobStore, access: Access, spool: Path) -> flask.Flask:
    """`spool` is a folder for uploads that have not been checked yet."""
    from werkzeug.middleware.proxy_fix import ProxyFix

    app = flask.Flask(__name__, static_folder=None)
    app.wsgi_app = ProxyFix(app.wsgi_app, x_for=0, x_prefix=1)  # type: ignore[method-assign]
    listings = _Listings(cache)
    _guard(app, access, listings)
    _reading(app, cache, listings)
    _writing(app, cache, access, spool)
    return app
