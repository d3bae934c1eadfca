"""A botocore client made from s3fs's options, which renews its credentials and sorts its errors into faults.

s3fs itself sends every request and every byte through one event-loop thread, and cannot give a range a condition.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.utils import parse_timestamp

from riffle import RecipeError
from riffle_server.storage.backends.retry import Fault, Kind, kind_of_status
from riffle_server.storage.secrets import redact, remember

_CONFIG = {"connect_timeout": 5, "read_timeout": 15, "max_pool_connections": 64}
_RENEWAL_SECONDS = 0.02  # between two searches for credentials, however many threads were refused
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_PASSING = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "IncompleteBody", "BadDigest"}
_DENIED = {"InvalidToken", "InvalidAccessKeyId", "AccessDenied"}

_CLIENT_OPTIONS = {
    "endpoint_url": "endpoint_url",
    "region_name": "region_name",
    "use_ssl": "use_ssl",
    "verify": "verify",
    "key": "aws_access_key_id",
    "username": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "password": "aws_secret_access_key",
    "token": "aws_session_token",
}
_OTHER_OPTIONS = {"anon", "profile", "client_kwargs", "config_kwargs", "requester_pays", "s3_additional_kwargs"}
_IDLE_OPTIONS = {  # they tune caches and buffers of s3fs that are not in use here
    *("default_block_size", "default_fill_cache", "default_cache_type", "cache_regions", "max_concurrency"),
    *("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache", "local_expiry_check"),
    *("fixed_upload_size", "version_aware"),
}


class Missing(Exception):
    """There is no such object or bucket."""


class Replaced(Exception):
    """The object is not the version that was asked for."""


@dataclass(frozen=True)
class Login:
    client: Any
    credentials: Any  # None when anonymous
    verify: bool | str  # or the path of a CA bundle
    made: float


class S3Client:
    """Threads may share it. Each call is one attempt, and raises Fault, Missing or Replaced."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        if unknown := sorted(map(str, options.keys() - {*_CLIENT_OPTIONS, *_OTHER_OPTIONS, *_IDLE_OPTIONS})):
            known = ", ".join(sorted({*_CLIENT_OPTIONS, *_OTHER_OPTIONS}))
            raise RecipeError(f"`storage` has the option {unknown[0]!r}, which S3 does not know. Use one of: {known}.")
        self._options = options
        self._login: Login | None = None
        self._lock = threading.Lock()
        self._sent = threading.local()
        self.has_answered = False

    def login(self) -> Login:
        with self._lock:
            if self._login is None:
                self._login = self._log_in()
            return self._login

    def call(self, operation: str, **parameters: Any) -> Any:
        with self.faults():
            client = self.login().client
            extra = dict(self._options.get("s3_additional_kwargs") or {})
            if self._options.get("requester_pays"):
                extra["RequestPayer"] = "requester"
            if extra:
                model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation])
                extra = {name: value for name, value in extra.items() if name in model.input_shape.members}
            answer = getattr(client, operation)(**extra | parameters)
        self.has_answered = True
        return answer

    def last_request(self) -> Any:
        """What this thread's last call sent, after any redirection."""
        return self._sent.request

    def refusal(self, status: int, code: str) -> Exception:
        """What to raise for an answer that is an error."""
        if status == 404:
            return Missing(code)
        if status in (412, 416):
            return Replaced()
        cause = f"S3 answered {status} {code}" if code != str(status) else f"S3 answered {status}"
        kind = Kind.DENIED if code in _DENIED else kind_of_status(status)
        if kind is Kind.DENIED or code in _EXPIRED:
            self._renew()
        return Fault(Kind.PASSING if code in _EXPIRED or code in _PASSING else kind, cause)

    @contextlib.contextmanager
    def faults(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            raise self.refusal(status, error.response.get("Error", {}).get("Code") or "") from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            self._renew()
            raise Fault(Kind.DENIED, str(error)) from None
        except exceptions.CredentialRetrievalError:
            self._renew()  # the message is left out: it quotes a program's output
            raise Fault(Kind.PASSING, "the provider of AWS credentials failed") from None
        except (exceptions.ConnectionError, exceptions.ReadTimeoutError) as error:
            raise Fault(Kind.UNREACHABLE, str(error)) from None
        except (exceptions.HTTPClientError, exceptions.IncompleteReadError, exceptions.ConfigParseError) as error:
            raise Fault(Kind.PASSING, str(error)) from None
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            raise RecipeError(f"Cannot use S3: {redact(str(error))}. Correct `path` or `storage`.") from None
        except exceptions.BotoCoreError as error:
            raise Fault(Kind.LASTING, str(error)) from None
        except (Fault, Missing, Replaced, RecipeError):
            raise
        except Exception as error:  # botocore lets through those of its parsers, urllib3 and credential refreshes
            self._renew()
            raise Fault(Kind.PASSING, f"{type(error).__name__}: {str(error)[:200]}") from None

    def _renew(self) -> None:
        """A session reads the credentials file and runs `credential_process` only once, so the next call makes anew."""
        with self._lock:
            if self._login and time.monotonic() - self._login.made > _RENEWAL_SECONDS:
                self._login = None

    def _log_in(self) -> Login:
        options = self._options
        session = botocore.session.Session(profile=options.get("profile"))
        session.register_component("data_loader", _LOADER)
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
        # Many stores that speak S3 do not know the newer checksums.
        session.set_config_variable("request_checksum_calculation", "when_required")
        session.set_config_variable("response_checksum_validation", "when_required")
        try:
            arguments = {new: options[old] for old, new in _CLIENT_OPTIONS.items() if options.get(old) is not None}
            arguments |= options.get("client_kwargs") or {}
            keys = [arguments.pop(f"aws_{name}", None) for name in ("access_key_id", "secret_access_key")]
            token = arguments.pop("aws_session_token", None)
            config = _CONFIG | (options.get("config_kwargs") or {}) | {"retries": {"total_max_attempts": 1}}
            if options.get("anon"):
                config["signature_version"] = UNSIGNED
            elif any(keys):
                if not all(keys):
                    raise ValueError("`key` and `secret` must be given together")
                session.set_credentials(*map(str, keys), token)
            client = session.create_client("s3", config=Config(**config), **arguments)
        except (TypeError, ValueError, AttributeError) as error:
            raise RecipeError(f"Cannot use S3: {redact(str(error))}. Correct `storage`.") from None
        client.meta.events.register("before-send.s3.GetObject", self._note_request)
        credentials = None if options.get("anon") else session.get_credentials()
        if credentials is not None:
            for value in credentials.get_frozen_credentials()[:3]:
                remember(value)
        verify = arguments.get("verify", session.get_config_variable("ca_bundle") or True)
        return Login(client, credentials, verify, time.monotonic())

    def _note_request(self, request: Any, **_: Any) -> None:
        self._sent.request = request


def _parse_time(text: str) -> Any:
    """botocore's own parser takes most of the time of a long listing."""
    try:
        return datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return parse_timestamp(text)


_LOADER = botocore.session.Session().get_component("data_loader")  # parses S3's model once, not for each session
