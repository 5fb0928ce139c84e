"""The user's pip settings, in the form that uv reads. uv does not look at pip's own."""

import configparser
import os
import sys
from pathlib import Path

from tfbuild import paths, text
from tfbuild.errors import InputError

_TO_UV = {
    "index-url": ["UV_INDEX_URL"],
    "extra-index-url": ["UV_EXTRA_INDEX_URL"],
    "find-links": ["UV_FIND_LINKS"],
    "trusted-host": ["UV_INSECURE_HOST"],
    "cert": ["SSL_CERT_FILE"],
    "client-cert": ["SSL_CLIENT_CERT"],
    "proxy": ["HTTPS_PROXY", "HTTP_PROXY"],
    "timeout": ["UV_HTTP_TIMEOUT"],
    "default-timeout": ["UV_HTTP_TIMEOUT"],
}


def _files() -> list[Path]:
    """In pip's order, where a later file overrules an earlier one."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    shared = os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep)
    found = [*(Path(folder, "pip/pip.conf") for folder in shared), Path("/etc/pip.conf")]
    if not (chosen and Path(chosen).exists()):
        home = paths.user_home()
        if home:
            found.append(home / ".pip/pip.conf")
        if config := os.environ.get("XDG_CONFIG_HOME") or (home and home / ".config"):
            found.append(Path(config, "pip/pip.conf"))
    found.append(Path(os.environ.get("VIRTUAL_ENV") or sys.prefix, "pip.conf"))
    return [path for path in [*found, *([Path(chosen)] if chosen else [])] if path.is_file()]


def read() -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _files():
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(text.read(path))
        except configparser.Error:
            raise InputError(f"pip's settings in {path} cannot be read.", "Correct that file.") from None
        for name in sections.keys() & set(parser.sections()):
            sections[name] |= {key.replace("_", "-"): value for key, value in parser.items(name)}
    from_variables = {
        name[4:].lower().replace("_", "-"): value
        for name, value in os.environ.items()
        if name.startswith("PIP_")
    }
    return {
        key: value
        for key, value in (sections["global"] | sections["install"] | from_variables).items()
        if value
    }


def for_uv() -> tuple[dict[str, str], list[str]]:
    """An environment and arguments. URLs may hold passwords, so they stay out of the arguments."""
    settings, env = read(), dict(os.environ)
    for key in settings.keys() & _TO_UV.keys():
        value = ("," if key == "find-links" else " ").join(settings[key].split())
        for variable in _TO_UV[key]:
            if not (variable.startswith("UV_") and variable in os.environ):
                env[variable] = (
                    value.split(".")[0] if "timeout" in key else settings[key] if "cert" in key else value
                )
    if "extra-index-url" in settings:
        env.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # As pip chooses among indexes.
    no_index = settings.get("no-index", "").lower() in ("1", "true", "yes", "on")
    return env, ["--no-index"] * no_index
