"""A store that is a `tfbuild cache serve` somewhere else."""

from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import requests

from tfbuild import download, records
from tfbuild.cache.store import Conflict, Entry, Listing, Missing, Speedup
from tfbuild.errors import CacheError, InputError, UsageError

_TOKEN_HINT = "Set TFBUILD_TOKEN to the token that the server was given."


class HttpStore:
    def __init__(self, location: str, token: str | None) -> None:
        parts = urlsplit(location)
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")
        self._session = download.http_session()
        if secret := (token or unquote(parts.password or "")).strip():
            if not (secret.isascii() and secret.isprintable()):
                raise UsageError("TFBUILD_TOKEN holds characters that a token cannot have.", _TOKEN_HINT)
            self._session.auth = ("tfbuild", secret)

    def _request(
        self, method: str, path: str, body: bytes | Path | None = None, **query: str
    ) -> requests.Response:
        """Every request here can be repeated without harm, so a server that restarts is waited for."""
        for failures in range(download.ATTEMPTS):
            try:
                response = self._send(method, f"{self.location}/api/{path}", body, query)
                if response.status_code not in download.RETRY_STATUSES:
                    return self._checked(response)
                reason = f"it answered {response.status_code} {response.reason}"
            except requests.RequestException as error:
                reason = download.reason_of(error)
            if failures + 1 < download.ATTEMPTS:
                download.pause(failures)
        raise CacheError(
            f"The cache at {self.location} cannot be reached: {reason}.", "Check the server and the network."
        )

    def _send(
        self, method: str, url: str, body: bytes | Path | None, query: dict[str, str]
    ) -> requests.Response:
        if not isinstance(body, Path):
            return self._session.request(method, url, data=body, params=query, timeout=download.TIMEOUT)
        with body.open("rb") as file:  # The server reads the whole wheel again before it answers.
            return self._session.request(method, url, data=file, params=query, timeout=(60, 1800))

    def _checked(self, response: requests.Response) -> requests.Response:
        if response.ok:
            return response
        is_ours = response.headers.get("Content-Type", "").startswith("text/plain")
        message = (
            response.text[:500].strip()
            if is_ours
            else f"It answered {response.status_code} {response.reason}."
        )
        hint = (
            _TOKEN_HINT if response.status_code in (401, 403) else "" if is_ours else "Is it a tfbuild cache?"
        )
        kind = {404: Missing, 409: Conflict}.get(response.status_code, CacheError) if is_ours else CacheError
        raise kind(f"{self.location}: {message}", hint)

    def listing(self) -> Listing:
        try:
            return records.from_json(
                self._request("GET", "wheels", add_ons="1").content,
                Listing,
                f"The listing of {self.location}",
            )
        except InputError as error:
            raise CacheError(
                error.message, "Is it a tfbuild cache, and is this tfbuild as new as the server?"
            ) from None

    def push(self, wheel: Path, entry: Entry) -> bool:
        path = f"wheels/{quote(entry.filename)}"
        # Asked first, as a refusal in the middle of a large upload looks like a broken connection.
        self._request("POST", f"{path}/offer", size=str(entry.size), sha256=entry.sha256)
        return self._request("PUT", path, wheel, sha256=entry.sha256).status_code == 201

    def opener(self, entry: Entry) -> download.Opener:
        return download.http_opener(self.url(entry), self._session)

    def url(self, entry: Entry) -> str:
        return f"{self.location}/files/{quote(entry.filename)}"

    def remove(self, filename: str) -> None:
        self._request("DELETE", f"wheels/{quote(filename, safe='')}")

    def yank(self, filename: str, reason: str | None) -> None:
        path = f"wheels/{quote(filename, safe='')}/yank"
        self._request("DELETE", path) if reason is None else self._request("PUT", path, reason.encode())

    def record(self, filename: str, speedups: tuple[Speedup, ...]) -> None:
        self._request("PUT", f"wheels/{quote(filename, safe='')}/speedups", records.to_json(speedups))
