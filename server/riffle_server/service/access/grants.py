"""Who may read which recipes."""

from __future__ import annotations

import hashlib
import hmac
import logging
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from riffle import AccessDenied, RecipeError
from riffle_server.recipe.document import Item, decode_text, load_text
from riffle_server.service.access.recipes import recipe_name
from riffle_server.storage.secrets import remember

log = logging.getLogger(__name__)

_SAFE_LENGTH = 16
_EXAMPLE = '- {name: vision, secret: LONG-RANDOM-TEXT, recipes: ["vision/*"]}'


class UnknownCaller(AccessDenied):
    """No secret came, or one that the access file lacks."""


@dataclass(frozen=True, slots=True)
class Grant:
    """What one secret may read."""

    name: str  # for logs
    patterns: tuple[str, ...]

    def allows(self, recipe: str) -> bool:
        return any(recipe == pattern or fnmatchcase(recipe, pattern) for pattern in self.patterns)

    def require(self, recipe: str) -> None:
        """Says the same whether or not the recipe exists."""
        if not self.allows(recipe):
            allowed = ", ".join(self.patterns[:20]) or "none"
            raise AccessDenied(
                f"this secret may not read a recipe named {recipe!r}. It may read: {allowed}. "
                "Check the name and the secret."
            )


_EVERYTHING = Grant("", ("*",))


class Access:
    """The access file, which is read again whenever it has changed. With no file, every caller may read everything."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._version = path and _version_of(path)
        self._grants = _read_grants(path) if path else []

    def grant(self, secret: str) -> Grant:
        if self._path is None:
            return _EVERYTHING
        self._refresh(self._path)
        # Digests have one length, and all are compared, so the time taken tells nothing of any secret.
        digest = _digest(secret)
        matches = [grant for known, grant in self._grants if hmac.compare_digest(known, digest)]
        if not matches:
            problem = "does not know this secret. Check" if secret else "needs a secret. Give"
            raise UnknownCaller(f"the server {problem} `secret` (RIFFLE_SECRET).")
        return matches[0]

    def _refresh(self, path: Path) -> None:
        if (version := _version_of(path)) != self._version:
            self._version = version
            try:
                self._grants = _read_grants(path)
                log.info("Read the access file again.", extra={"secrets": len(self._grants)})
            except RecipeError as error:  # a slip in an edit must not stop every job
                log.error("%s Until then, the secrets that were read before still hold.", error)


def bearer_secret(authorization: str) -> str:
    scheme, _, secret = authorization.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def _version_of(path: Path) -> tuple[int, ...] | None:
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode("utf-8", "backslashreplace")).digest()


def _read_grants(path: Path) -> list[tuple[bytes, Grant]]:
    """No message quotes the file, since any part of it may be a secret."""
    try:
        entries = load_text(decode_text(path.read_bytes()), str(path)).value
    except OSError as error:
        raise RecipeError(f"the access file {path} cannot be read ({error.strerror}). Check --access.") from None
    if not isinstance(entries, list):
        raise RecipeError(f"the access file {path} is not a list. Write an entry for each secret: {_EXAMPLE}")
    grants: dict[bytes, Grant] = {}
    for entry in entries:
        where = f"{path}, line {entry.line}"
        secret, grant = _read_entry(entry, where)
        if grants.setdefault(_digest(secret), grant) is not grant:
            raise RecipeError(f"{where}: an earlier entry has the same secret. Join the two.")
        if len(secret) < _SAFE_LENGTH:
            log.warning("%s: the secret could be guessed. Use %d or more random characters.", where, _SAFE_LENGTH)
        else:  # to hide a short one wherever it stands would give it away
            remember(secret)
    return list(grants.items())


def _read_entry(entry: Item, where: str) -> tuple[str, Grant]:
    fields = entry.value
    if not isinstance(fields, dict) or fields.keys() - {"name"} != {"secret", "recipes"}:
        raise RecipeError(f"{where}: an entry has `secret`, `recipes` and perhaps `name`, as in: {_EXAMPLE}")
    secret, recipes = _text(fields["secret"]), fields["recipes"]
    if not (secret and secret.isascii() and secret.isprintable()):
        raise RecipeError(f"{where}: `secret` is empty or not printable ASCII. Make one with `openssl rand -hex 24`.")
    patterns = [_text(each) for each in (recipes.value if isinstance(recipes.value, list) else [recipes])]
    if not all(patterns):
        raise RecipeError(f'{where}: `recipes` must list names or patterns, such as [mix, "team/*"].')
    name = _text(fields["name"]) if "name" in fields else f"line {entry.line}"
    return secret, Grant(name, tuple(map(recipe_name, patterns)))


def _text(item: Item) -> str:
    """A scalar as it was spelled, or nothing."""
    if item.value is None or isinstance(item.value, list | dict):
        return ""
    return (item.value if isinstance(item.value, str) else item.text).strip()
