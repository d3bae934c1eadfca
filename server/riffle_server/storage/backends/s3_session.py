"""Calls S3 through s3fs, renews its credentials and sorts its errors into faults.

Only `call_s3` is used: s3fs's own reads cannot give a range a condition, and its listings are cached.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from aiobotocore.session import AioSession
from aiohttp import ClientPayloadError
from botocore import exceptions
from botocore.utils import parse_timestamp
from fsspec.asyn import sync
from s3fs import S3FileSystem

from riffle import RecipeError
from riffle_server.storage.backends.retry import Fault, Kind, kind_of_status
from riffle_server.storage.secrets import redact, remember

_CONFIG = {
    "max_pool_connections": 64,
    # Many stores that speak S3 do not know the newer checksums.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_LOADER = AioSession().get_component("data_loader")  # parses S3's model once, not for each session
_RENEWAL_SECONDS = 0.02  # between two searches for credentials, however many threads were refused
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_PASSING = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "IncompleteBody", "BadDigest"}
_DENIED = {"InvalidToken", "InvalidAccessKeyId", "AccessDenied"}

_CLIENT_OPTIONS = {  # as `client_kwargs` spells them, which wins if it has them too
    **{name: name for name in ("endpoint_url", "region_name", "use_ssl", "verify")},
    **dict.fromkeys(("key", "username"), "aws_access_key_id"),
    **dict.fromkeys(("secret", "password"), "aws_secret_access_key"),
    "token": "aws_session_token",
}
_OPTIONS = {
    *_CLIENT_OPTIONS,
    "anon",
    "profile",
    "client_kwargs",
    "config_kwargs",
    "requester_pays",
    "s3_additional_kwargs",
}
_IDLE_OPTIONS = {  # they tune caches and buffers of s3fs that are not in use here
    *("default_block_size", "default_fill_cache", "default_cache_type", "cache_regions", "max_concurrency"),
    *("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache", "local_expiry_check"),
    *("fixed_upload_size", "version_aware"),
}


class Missing(Exception):
    """There is no such object or bucket."""


class Replaced(Exception):
    """The object is not the version that was asked for."""


class S3Session:
    """Threads may share it. Each call is one attempt, and raises Fault, Missing or Replaced."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        if unknown := sorted(map(str, options.keys() - _OPTIONS - _IDLE_OPTIONS)):
            known = ", ".join(sorted(_OPTIONS))
            raise RecipeError(f"`storage` has the option {unknown[0]!r}, which S3 does not know. Use one of: {known}.")
        self._options = {name: value for name, value in options.items() if value is not None}
        self._fs: S3FileSystem | None = None
        self._connected = 0.0
        self._lock = threading.Lock()
        self.has_answered = False

    def call(self, operation: str, check: Callable[[Any], None] = lambda headers: None, **parameters: Any) -> Any:
        """The store's answer, with its `Body` as bytes. `check` sees the headers before a body is read."""
        try:
            with self._lock:
                if self._fs is None:
                    self._fs, self._connected = _connect(self._options), time.monotonic()
                fs = self._fs
            answer = fs.call_s3(operation, **parameters)
            if "Body" in answer:
                answer["Body"] = sync(fs.loop, _receive, answer, check)
        except (Fault, Replaced, RecipeError):
            raise
        except Exception as error:
            refusal = error.__cause__  # s3fs turns the store's refusals into OSErrors, which tell less
            raise self._fault(refusal if isinstance(refusal, exceptions.ClientError) else error) from None
        self.has_answered = True
        return answer

    def _fault(self, error: Exception) -> Exception:
        match error:
            case exceptions.ClientError():
                return self._refusal(error.response)
            case exceptions.NoCredentialsError() | exceptions.PartialCredentialsError():
                self._renew()
                return Fault(Kind.DENIED, str(error))
            case exceptions.CredentialRetrievalError():
                self._renew()  # the message is left out: it quotes a program's output
                return Fault(Kind.PASSING, "the provider of AWS credentials failed")
            case exceptions.ConnectionError() | exceptions.ReadTimeoutError():
                return Fault(Kind.UNREACHABLE, str(error))
            case exceptions.HTTPClientError() | exceptions.IncompleteReadError() | exceptions.ConfigParseError():
                return Fault(Kind.PASSING, str(error))
            case exceptions.ParamValidationError() | exceptions.ProfileNotFound():
                return RecipeError(f"Cannot use S3: {redact(str(error))}. Correct `path` or `storage`.")
            case exceptions.BotoCoreError():
                return Fault(Kind.LASTING, str(error))
        if not isinstance(error, ClientPayloadError):  # botocore lets through the errors of credential refreshes
            self._renew()
        return Fault(Kind.PASSING, f"{type(error).__name__}: {str(error)[:200]}")

    def _refusal(self, answer: Mapping[str, Any]) -> Exception:
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = answer.get("Error", {}).get("Code") or ""
        if status == 404:
            return Missing(code)
        if status in (412, 416):
            return Replaced()
        cause = f"S3 answered {status} {code}" if code != str(status) else f"S3 answered {status}"
        kind = Kind.DENIED if code in _DENIED else kind_of_status(status)
        if kind is Kind.DENIED or code in _EXPIRED:
            self._renew()
        return Fault(Kind.PASSING if code in _EXPIRED or code in _PASSING else kind, cause)

    def _renew(self) -> None:
        """A session reads the credentials file and runs `credential_process` only once, so the next call makes anew."""
        with self._lock:
            if time.monotonic() - self._connected > _RENEWAL_SECONDS:
                self._fs = None


def _connect(options: Mapping[str, Any]) -> S3FileSystem:
    session = AioSession(profile=options.get("profile"))
    session.register_component("data_loader", _LOADER)
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
    try:
        client = {new: options[old] for old, new in _CLIENT_OPTIONS.items() if old in options}
        client |= options.get("client_kwargs", {})
        keys = {name: str(client[name]) for name in ("aws_access_key_id", "aws_secret_access_key") if client.get(name)}
        if len(keys) == 1 and not options.get("anon"):
            raise ValueError("`key` and `secret` must be given together")
        fs = S3FileSystem(
            session=session,
            client_kwargs=client | keys,  # as text, though a recipe may have spelt them as numbers
            config_kwargs=_CONFIG | options.get("config_kwargs", {}) | {"retries": {"total_max_attempts": 1}},
            skip_instance_cache=True,
            **{name: options[name] for name in ("anon", "requester_pays", "s3_additional_kwargs") if name in options},
        )
        fs.retries = 1  # s3fs counts attempts, and retry.py decides on more
        fs.connect()
    except (TypeError, ValueError, AttributeError) as error:
        raise RecipeError(f"Cannot use S3: {redact(str(error))}. Correct `storage`.") from None
    if not fs.anon and not keys and (credentials := sync(fs.loop, session.get_credentials)):
        for value in sync(fs.loop, credentials.get_frozen_credentials)[:3]:
            remember(value)
    return fs


async def _receive(answer: Mapping[str, Any], check: Callable[[Any], None]) -> bytes:
    async with answer["Body"] as body:
        check(answer["ResponseMetadata"]["HTTPHeaders"])
        return bytes(await body.read())


def _parse_time(text: str) -> Any:
    """botocore's own parser takes most of the time of a long listing."""
    try:
        return datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return parse_timestamp(text)
