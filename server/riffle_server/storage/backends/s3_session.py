"""Calls S3, renews its credentials and sorts its errors into faults.

s3fs serves every request but GET, which goes through plain botocore: passing the bytes through s3fs's event loop
doubles the CPU time of a stream of Parquet text.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from aiobotocore.session import AioSession
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.session import Session
from botocore.utils import parse_timestamp
from fsspec.asyn import sync
from s3fs import S3FileSystem

from riffle import RecipeError, RiffleError
from riffle_server.storage.backends.retry import RESTORE, Fault, Kind, answered, kind_of_status
from riffle_server.storage.files import T
from riffle_server.storage.secrets import redact, remember

_CONFIG = {
    "connect_timeout": 5,
    "read_timeout": 15,
    "max_pool_connections": 64,
    # Many stores that speak S3 do not know the newer checksums.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_LOADER = Session().get_component("data_loader")  # parses S3's model once, not for each session
_RENEWAL_SECONDS = 0.02  # between two searches for credentials, however many threads were refused
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_PASSING = {
    *("RequestTimeout", "IncompleteBody", "BadDigest"),
    *("SlowDown", "Throttling", "ThrottlingException", "KMS.ThrottlingException"),
}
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


class Replaced(Exception):
    """The object is not the version that was asked for."""


class S3Session:
    """Threads may share it. A call is one attempt. It gives None if nothing is there, or raises Fault or Replaced."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        if unknown := sorted(map(str, options.keys() - _OPTIONS - _IDLE_OPTIONS)):
            known = ", ".join(sorted(_OPTIONS))
            raise RecipeError(f"`storage` has the option {unknown[0]!r}, which S3 does not know. Use one of: {known}.")
        self._options = {name: value for name, value in options.items() if value is not None}
        self._clients: dict[Callable[..., Any], Any] = {}  # by the function that connects each
        self._connected = 0.0
        self._lock = threading.Lock()
        self.has_answered = False

    def call(self, operation: str, **parameters: Any) -> Any:
        return self._attempt(lambda: self._client(_connect_s3fs).call_s3(operation, **parameters))

    def get(self, check: Callable[[Any], None] = lambda headers: None, **parameters: Any) -> bytes | None:
        """An object, or a range of it. `check` sees the answer's headers before its body is read."""

        def request() -> bytes:
            client = self._client(_connect_botocore)
            known = client.meta.service_model.operation_model("GetObject").input_shape.members
            extra = {name: value for name, value in _extras(self._options).items() if name in known}
            answer = client.get_object(**extra | parameters)
            with contextlib.closing(answer["Body"]) as body:
                check(answer["ResponseMetadata"]["HTTPHeaders"])
                return bytes(body.read())

        return self._attempt(request)

    def _client(self, connect: Callable[[Mapping[str, Any]], Any]) -> Any:
        with self._lock:
            if connect not in self._clients:
                try:
                    self._clients[connect] = connect(self._options)
                except (TypeError, ValueError, AttributeError) as error:
                    raise RecipeError(f"Cannot use S3: {redact(str(error))}. Correct `storage`.") from None
                if len(self._clients) == 1:
                    self._connected = time.monotonic()
            return self._clients[connect]

    def _attempt(self, request: Callable[[], T]) -> T | None:
        try:
            answer = request()
        except (Fault, Replaced, RiffleError):
            raise
        except Exception as error:
            refusal = error.__cause__  # s3fs turns the store's refusals into OSErrors, which tell less
            if fault := self._fault(refusal if isinstance(refusal, exceptions.ClientError) else error):
                raise fault from None
            return None
        self.has_answered = True
        return answer

    def _fault(self, error: Exception) -> Exception | None:
        match error:
            case exceptions.ClientError():
                return self._refusal(error.response)
            case exceptions.NoCredentialsError() | exceptions.PartialCredentialsError():
                self.renew()
                return Fault(Kind.DENIED, str(error))
            case exceptions.CredentialRetrievalError():
                self.renew()  # the message is left out: it quotes a program's output
                return Fault(Kind.PASSING, "the provider of AWS credentials failed")
            case exceptions.ConnectionError() | exceptions.ReadTimeoutError():
                return Fault(Kind.UNREACHABLE, str(error))
            case exceptions.HTTPClientError() | exceptions.IncompleteReadError() | exceptions.ConfigParseError():
                return Fault(Kind.PASSING, str(error))
            case exceptions.ParamValidationError() | exceptions.ProfileNotFound():
                return RecipeError(f"Cannot use S3: {redact(str(error))}. Correct `path` or `storage`.")
            case exceptions.BotoCoreError():
                return Fault(Kind.LASTING, str(error))
        self.renew()  # botocore lets through the errors of its parsers, urllib3 and credential refreshes
        return Fault(Kind.PASSING, f"{type(error).__name__}: {str(error)[:200]}")

    def _refusal(self, answer: Mapping[str, Any]) -> Exception | None:
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = answer.get("Error", {}).get("Code") or ""
        if status == 404:
            return None
        if status in (412, 416):
            return Replaced()
        message = answer.get("Error", {}).get("Message") or ""
        cause = answered("S3", status if code == str(status) else f"{status} {code}", message)
        kind = Kind.DENIED if code in _DENIED else kind_of_status(status)
        if code == "InvalidObjectState":
            return Fault(Kind.REFUSED, f"{cause} {RESTORE}")
        if status < 500 and code not in _PASSING and (code.startswith("KMS.") or "kms:" in message):
            return Fault(Kind.REFUSED, f"{cause} Enable its KMS key, and let these credentials use it.")
        if kind is Kind.DENIED or code in _EXPIRED:
            # Without leave to list, every missing key is a plain denial, and a new session for each would be slow.
            self.renew(1.0 if code in ("AccessDenied", "403") else _RENEWAL_SECONDS)
        return Fault(Kind.PASSING if code in _EXPIRED or code in _PASSING else kind, cause, code)

    def renew(self, least_age: float = _RENEWAL_SECONDS) -> None:
        """A session reads the credentials file and runs `credential_process` only once, so the next call makes anew."""
        with self._lock:
            if time.monotonic() - self._connected > least_age:
                self._clients.clear()


def _connect_s3fs(options: Mapping[str, Any]) -> S3FileSystem:
    session = AioSession()
    client, config = _prepare(session, options)
    fs = S3FileSystem(
        session=session,
        client_kwargs=client,
        config_kwargs=config,
        s3_additional_kwargs=_extras(options),
        skip_instance_cache=True,
    )
    fs.retries = 1  # s3fs counts attempts, and retry.py decides on more
    fs.connect()
    if not options.get("anon") and (credentials := sync(fs.loop, session.get_credentials)):
        remember(*sync(fs.loop, credentials.get_frozen_credentials)[:3])
    return fs


def _connect_botocore(options: Mapping[str, Any]) -> Any:
    session = Session()
    client, config = _prepare(session, options)
    if not options.get("anon") and (credentials := session.get_credentials()):
        remember(*credentials.get_frozen_credentials()[:3])
    return session.create_client("s3", config=Config(**config), **client)


def _prepare(session: Session, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sets the session up, and gives the arguments of its client and of the client's Config."""
    if "profile" in options:
        session.set_config_variable("profile", options["profile"])
    session.register_component("data_loader", _LOADER)
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
    client = {new: options[old] for old, new in _CLIENT_OPTIONS.items() if old in options}
    client |= options.get("client_kwargs", {})
    *keys, token = (client.pop(f"aws_{name}", None) for name in ("access_key_id", "secret_access_key", "session_token"))
    config = _CONFIG | options.get("config_kwargs", {}) | {"retries": {"total_max_attempts": 1}}
    if options.get("anon"):
        config["signature_version"] = UNSIGNED
    elif any(keys):
        if not all(keys):
            raise ValueError("`key` and `secret` must be given together")
        session.set_credentials(*map(str, keys), token)
    return client, config


def _extras(options: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters for every request that knows them."""
    payer = {"RequestPayer": "requester"} if options.get("requester_pays") else {}
    return {**options.get("s3_additional_kwargs", {}), **payer}


def _parse_time(text: str) -> Any:
    """botocore's own parser takes most of the time of a long listing."""
    try:
        return datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return parse_timestamp(text)
