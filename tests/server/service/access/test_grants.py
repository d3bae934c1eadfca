import base64
import json
import logging
import re
import ssl
import urllib.error
from dataclasses import replace
from pathlib import Path

import pytest
import trustme

import riffle
from riffle._transport import channel as _channel
from riffle._transport.discovery import Endpoint
from riffle._wire import checkpoint as _checkpoint
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.access.grants import Access
from tests.server.service.helpers import announced, ask, eventually, get, status, take, write_recipes
from tests.support.servers import ServerProcess, run_riffle, write_recipe

VISION, SPEECH, ADMIN = "vision-0123456789abcdef", "speech-0123456789abcdef", "admin-0123456789abcdef"
ENTRIES = [
    {"name": "vision", "secret": VISION, "recipes": ["vision/*", "speech/shared.yaml"]},
    {"name": "speech", "secret": SPEECH, "recipes": ["speech/*"]},
    {"name": "admin", "secret": ADMIN, "recipes": ["*"]},
]


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pem")
    ours, theirs = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(folder / "ca")
    theirs.cert_pem.write_to_path(folder / "other-ca")
    for name, authority, host in [
        ("server", ours, "127.0.0.1"),
        ("client", ours, "rank"),
        ("stranger", theirs, "rank"),
    ]:
        issued = authority.issue_cert(host)
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "junk").write_text("no certificate")
    return folder


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, pem):
    """A server with mutual TLS and secrets. `client` is the vision team's way in."""
    folder = tmp_path_factory.mktemp("guarded")
    recipes = write_recipes(folder, "vision/mix", "speech/unreleased", "speech/shared")
    flags = ["--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key", "--client-ca", pem / "ca"]
    flags += ["--access", write_recipe(folder / "access.yaml", ENTRIES), "--metrics", "127.0.0.1:0"]
    with ServerProcess(recipes, folder / "home", *flags) as server:
        server.url, server.access = announced(server, "metrics"), folder / "access.yaml"
        server.client = riffle.Server(
            server.address, secret=VISION, ca=pem / "ca", cert=pem / "client.crt", key=pem / "client.key", patience=20
        )
        with riffle.Stream("vision/mix", 2, server=server.client, job="cats") as stream:
            server.checkpoint = _checkpoint.decode(stream.checkpoint())
        yield server


def calls_on(recipe, server, checkpoint):
    about = {"recipe": pb.RecipeRef(name=recipe), "job": "run"}
    return [
        lambda: riffle.Stream(recipe, 2, server=server).close(),
        lambda: ask(server, "Commit", pb.CommitRequest(label="a", checkpoint=checkpoint, **about), pb.CommitReply),
        lambda: ask(server, "Commits", pb.CommitsRequest(**about), pb.CommitsReply),
    ]


@pytest.mark.parametrize("recipe", ["vision/mix", "vision/mix.yaml", "speech/shared"])
def test_a_secret_opens_the_recipes_that_it_names(guarded, recipe):
    with riffle.Stream(recipe, 2, server=guarded.client, job="allowed") as stream:
        assert len(take(stream, 3)) == 6
        stream.commit("a")
        assert stream.commits() == {"a": stream.checkpoint()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"secret": None}, "needs a secret"),
        ({"secret": VISION[:-1]}, "does not know this secret"),
        ({"secret": "sécret"}, "printable ASCII"),
        ({"ca": "other-ca"}, "CERTIFICATE_VERIFY_FAILED.*`ca`"),
        ({"address": "localhost"}, "localhost.*(Hostname Verification|peer certificate).*an address that its cert"),
        ({"ca": "junk"}, "as PEM files"),
        ({"key": "stranger.key"}, "as PEM files"),
        ({"ca": "missing"}, "cannot read"),
    ],
    ids=str,
)
def test_a_client_that_cannot_prove_itself_is_refused_on_every_call(guarded, pem, change, message):
    change = {name: pem / value if value and name in ("ca", "cert", "key") else value for name, value in change.items()}
    if "address" in change:
        change["address"] = guarded.address.replace("127.0.0.1", change["address"])
    server = replace(guarded.client, **change)
    for call in [lambda: status(server), *reversed(calls_on("vision/mix", server, guarded.checkpoint))]:
        with pytest.raises(riffle.AccessDenied, match=message):
            call()


@pytest.mark.parametrize("change", [{}, {"cert": "stranger.crt", "key": "stranger.key"}, {"ca": None}], ids=str)
def test_a_server_that_hangs_up_on_a_missing_or_foreign_certificate_is_a_refusal_in_the_end(guarded, pem, change):
    files = {"cert": None, "key": None} | {name: value and pem / value for name, value in change.items()}
    server = replace(guarded.client, patience=0.2, **files)
    for call in [lambda: riffle.status(server), lambda: riffle.Stream("vision/mix", 2, server=server)]:
        with pytest.raises(riffle.AccessDenied, match=r"needs `ca`.*--client-ca also `cert` and `key`") as refusal:
            call()
        assert isinstance(refusal.value, riffle.Unavailable)
    assert riffle.status(guarded.client).server.version


def test_tls_against_a_server_without_it_is_refused(common, pem):
    with pytest.raises(riffle.AccessDenied, match=r"WRONG_VERSION_NUMBER.*one without TLS none of them"):
        status(riffle.Server(common.address, ca=pem / "ca"))


def test_another_teams_recipe_is_refused_in_the_same_words_whether_or_not_it_exists(guarded):
    messages = set()
    for recipe in ["speech/unreleased", "speech/unreleaset", "nothing"]:
        for call in calls_on(recipe, guarded.client, guarded.checkpoint):
            with pytest.raises(riffle.AccessDenied) as refusal:
                call()
            messages.add(str(refusal.value).replace(recipe, "NAME"))
    assert len(messages) == 1


def test_a_hint_names_only_recipes_that_the_caller_may_read(guarded):
    with pytest.raises(riffle.RecipeError, match="Did you mean 'vision/mix'"):
        riffle.Stream("vision/mux", 2, server=guarded.client)
    with pytest.raises(riffle.RecipeError) as refusal:
        riffle.Stream("vision/speech/unreleased", 2, server=guarded.client)
    assert "'speech/unreleased'" not in str(refusal.value)
    with pytest.raises(riffle.RecipeError, match="Did you mean 'speech/shared'"):
        riffle.Stream("vision/a/long/way/down/shared.yaml", 2, server=guarded.client)
    with pytest.raises(riffle.AccessDenied, match=r"It may read: vision/\*, speech/shared\."):
        riffle.Stream("recipes/vision/mix.yaml", 2, server=guarded.client)
    with pytest.raises(riffle.RecipeError, match=r'without "\.\."'):
        riffle.Stream("vision/../speech/unreleased", 2, server=guarded.client)


def browser_context(pem, identified=True):
    context = ssl.create_default_context(cafile=pem / "ca")
    if identified:
        context.load_cert_chain(pem / "client.crt", pem / "client.key")
    return context


def test_status_the_page_and_metrics_show_only_the_callers_recipes(guarded, pem):
    speech = replace(guarded.client, secret=SPEECH)
    with riffle.Stream("speech/unreleased", 2, server=speech, job="stored-whisper") as stream:
        take(stream, 1)
    eventually(lambda: list((guarded.home / "state").rglob("stored-whisper.record")))
    with riffle.Stream("speech/unreleased", 2, server=speech, job="open-whisper"):
        for secret, visible in [(VISION, False), (SPEECH, True), (ADMIN, True)]:
            basic = "Basic " + base64.b64encode(f"anyone:{secret}".encode()).decode()
            report = json.dumps(status(replace(speech, secret=secret)))
            page = get(guarded.url, basic, browser_context(pem))[0]
            metrics = get(f"{guarded.url}/metrics", f"Bearer {secret}", browser_context(pem))[0]
            assert ["open-whisper" in text for text in (report, page, metrics)] == [visible] * 3
            assert ["stored-whisper" in text for text in (report, page)] == [visible] * 2


@pytest.mark.parametrize("path", ["/", "/metrics"])
def test_the_page_and_metrics_need_a_secret_and_a_certificate(guarded, pem, path):
    for authorization in [None, "Bearer wrong", "Basic !!!", "Basic /w==", VISION]:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            get(guarded.url + path, authorization, browser_context(pem))
    with pytest.raises(OSError) as refusal:
        get(guarded.url + path, f"Bearer {VISION}", browser_context(pem, identified=False))
    assert not isinstance(refusal.value, urllib.error.HTTPError)


def test_the_status_command_takes_a_secret_and_certificates(guarded, pem, monkeypatch):
    flags = ["--server", guarded.address, "--ca", pem / "ca", "--cert", pem / "client.crt", "--key", pem / "client.key"]
    monkeypatch.setenv("RIFFLE_SECRET", VISION)
    assert run_riffle("status", *flags).stdout.startswith("Riffle ")
    assert "secret" in run_riffle("status", *flags, "--secret", "wrong-0123456789abcdef").stderr


def test_a_new_secret_works_at_once_and_a_withdrawn_one_ends_its_streams(guarded):
    guest = replace(guarded.client, secret="guest-0123456789abcdef")
    write_recipe(guarded.access, [*ENTRIES, {"secret": guest.secret, "recipes": "vision/mix"}])
    with riffle.Stream("vision/mix", 2, server=guest, job="guest") as stream:
        take(stream, 1)
        guarded.access.write_text(f"- [{guest.secret}")
        stream.commit("a broken file changes nothing")
        write_recipe(guarded.access, ENTRIES)
        with pytest.raises(riffle.AccessDenied):
            stream.commits()
        eventually(lambda: not status(guarded.client)["server"]["consumers"])
        with pytest.raises(riffle.AccessDenied):
            take(stream, 10**4)
    assert "0123456789abcdef" not in guarded.log.read_text()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "hunter2hunter2: [mix]",
        "- hunter2hunter2",
        "- {secret: hunter2hunter2}",
        "- {secret: hunter2hunter2, recipe: [mix]}",
        "- {secret: , recipes: [hunter2hunter2]}",
        "- {secret: hunter2hunter2, recipes: [[mix]]}",
        "- {secret: hunter2hunter2, recipes: *}",
        "- {secret: *hunter2hunter2, recipes: [a]}",
        "- {secret: !hunter2hunter2 , recipes: [a]}",
        "- {secret: hunter2hunter2, recipes: [a]}\n- {secret: hunter2hunter2, recipes: [b]}",
    ],
)
def test_a_wrong_access_file_is_refused_without_being_quoted(tmp_path, text):
    (tmp_path / "access.yaml").write_text(text)
    with pytest.raises(riffle.RecipeError, match=r"access\.yaml") as refusal:
        Access(tmp_path / "access.yaml")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manuals_access_file_works_however_it_was_saved(tmp_path, encoding):
    manual = (Path(__file__).parents[4] / "docs" / "security.md").read_text()
    (example,) = re.findall(r"```yaml\n(.*?)```", manual, re.S)
    (tmp_path / "access.yaml").write_text(example + "- {secret: 0012e3, recipes: x}\n", encoding, newline="\r\n")
    access = Access(tmp_path / "access.yaml")
    grants = [access.grant(secret) for secret in [*re.findall(r"secret: (\S+)", example), "0012e3"]]
    recipes = ["vision/a/b", "shared/eval", "visions", "x"]
    assert [list(filter(grant.allows, recipes)) for grant in grants] == [recipes[:2], recipes, ["x"]]


def test_a_secret_in_plain_text_beyond_loopback_brings_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(_channel.grpc, "insecure_channel", lambda *_: None)  # nothing is contacted
    _channel._warn_of_plain_secret.cache_clear()
    with caplog.at_level(logging.WARNING, "riffle"):
        for target in ["ipv4:127.0.0.1:1", "ipv6:[::1]:1", "unix:/x", "ipv4:192.0.2.1:1", "ipv4:192.0.2.1:1"]:
            _channel.open_channel(riffle.Server("x:1", secret=VISION), Endpoint(target, "", target))
    assert [record.args for record in caplog.records] == [("ipv4:192.0.2.1:1",)]
