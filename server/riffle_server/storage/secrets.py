"""Keeps credentials out of messages, logs and pages."""

import os
import re
import threading
from collections.abc import Mapping
from urllib.parse import quote, unquote

HIDDEN = "***"
_SHORTEST = 4  # hiding anything shorter would garble ordinary words, and so give the value away
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth(?!or$)|cookie|signature|connection_string", re.I)
_SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "HF_TOKEN",
)
_USER_INFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"""(https?://[^\s?]+\?)[^\s"']*[^\s"':,.)]""", re.I)

_known: dict[str, None] = {}  # in order of arrival
_MOST_KNOWN = 4096  # temporary credentials are renewed for as long as a server runs
_lock = threading.Lock()


def redact(text: str) -> str:
    """`text` without any credential that this process has been given, nor the user, password and query of any URL."""
    with _lock:
        values = [*_known, *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    text = redact_path(text)
    for value in sorted((value for value in values if len(value) >= _SHORTEST and value in text), key=len)[::-1]:
        text = text.replace(value, HIDDEN)
    return text


def redact_path(path: str) -> str:
    """Hides only the parts of a URL that carry credentials, so a bucket that is named like its key stays readable."""
    if "://" not in path:
        return path
    return _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(HIDDEN, path))


def remember(*values: str | None) -> None:
    with _lock:
        for value in (value for value in values if value and len(value) >= _SHORTEST):
            for spelling in (value, quote(value, safe=""), repr(value)[1:-1]):
                _known.pop(spelling, None)
                _known[spelling] = None
        while len(_known) > _MOST_KNOWN:
            del _known[next(iter(_known))]


def remember_url(url: str) -> None:
    if user_info := _USER_INFO.search(url):
        user, _, password = unquote(user_info[0]).partition(":")
        remember(password or (user if url.startswith("http") else None))  # elsewhere a lone name is no token
    if query := _QUERY.match(url):
        remember(url[query.end(1) :])


def remember_options(options: object, *, secret: bool = False) -> None:
    """Notes the credentials among fsspec options, however deep they lie."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            remember_options(value, secret=secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(options, list | tuple):
        for value in options:
            remember_options(value, secret=secret)
    elif secret and isinstance(options, str | int) and not isinstance(options, bool):
        remember(str(options))
        remember(str(options).rpartition(" ")[2].strip())  # the token of "Bearer TOKEN"
    elif isinstance(options, str):
        remember_url(options)
