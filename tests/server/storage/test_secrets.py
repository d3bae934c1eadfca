import socket
import traceback

import pytest

from riffle import Unavailable
from riffle_server.storage.access import Storage
from riffle_server.storage.secrets import redact


def test_options_and_the_environment_are_hidden(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-env")
    Storage({"secret": "top/level", "region_name": "eu-west-3", "headers": {"Authorization": "Bearer nested-one"}})
    assert redact("top/level top%2Flevel nested-one from-env eu-west-3") == "*** *** *** *** eu-west-3"


def test_a_url_loses_its_user_and_query_only():
    assert redact("at https://me:p@ss@host/a@b.csv?sig=1&x=2: gone") == "at https://***@host/a@b.csv?***: gone"
    assert redact("s3://bucket/what?.csv") == "s3://bucket/what?.csv"


def test_a_failure_shows_no_credential_of_its_url(monkeypatch):
    monkeypatch.setenv("RIFFLE_STORAGE_PATIENCE", "0")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2@127.0.0.1:{unheard.getsockname()[1]}/a.csv?signature=hunter3"
        with pytest.raises(Unavailable, match=r"a\.csv") as caught:
            Storage().stat(url)
    assert caught.value.__context__ is None
    assert "hunter" not in "".join(traceback.format_exception(caught.value))
