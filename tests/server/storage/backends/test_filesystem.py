import contextlib
import random
import socket
import socketserver
import ssl
import threading
from urllib.parse import parse_qs, urlsplit

import pytest
import trustme

from riffle import AccessDenied, Unavailable
from riffle_server.storage.access import Storage
from riffle_server.storage.files import FileChanged
from tests.support.web import ranged, web_server

DATA = random.Random(0).randbytes(10_000)
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


@pytest.fixture
def https(tmp_path):
    """The URL of a file behind a private authority, whose certificate is `ca.pem`."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with web_server(lambda request: ranged(request.headers["Range"], DATA), context) as address:
        yield f"{address}/a.bin"


@pytest.fixture
def tunnels(monkeypatch):
    """Sets HTTPS_PROXY to a proxy on loopback, and gives the ports that it has been asked for."""
    ports = []

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            ports.append(int(self.rfile.readline().split()[1].rpartition(b":")[2]))
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(("127.0.0.1", ports[-1])) as upstream:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                back = threading.Thread(target=copy, args=(upstream, self.connection), daemon=True)
                back.start()
                copy(self.connection, upstream)
                back.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("https_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.server_address[1]}")
        yield ports
        proxy.shutdown()


def read(url):
    storage = Storage()
    return storage.file(storage.stat(url)).read(5, 50).to_pybytes()


def test_https_trusts_the_authority_that_the_environment_names(https, tmp_path, monkeypatch):
    monkeypatch.setenv("RIFFLE_STORAGE_PATIENCE", "0")
    with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        read(https)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    assert read(https) == DATA[5:50]


def test_https_goes_through_the_proxy_unless_its_host_is_exempt(https, tunnels, tmp_path, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    assert read(https) == DATA[5:50]
    assert set(tunnels) == {urlsplit(https).port}
    tunnels.clear()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (read(https), tunnels) == (DATA[5:50], [])


class Azure:
    """One blob, for the real adlfs. As in Azure, its ETag has quotes in a header and none in a listing."""

    tag, is_archived, gets = "0x8D1", False, 0

    def answer(self, request):
        url = urlsplit(request.path)
        if parse_qs(url.query).get("comp") == ["list"]:
            facts = f"<Last-Modified>{DATE}</Last-Modified><Etag>{self.tag}</Etag><BlobType>BlockBlob</BlobType>"
            blob = (
                f"<Name>data/a.bin</Name><Properties>{facts}<Content-Length>{len(DATA)}</Content-Length></Properties>"
            )
            page = f"<Blobs><Blob>{blob}</Blob></Blobs><NextMarker/>"
            xml = f'<?xml version="1.0"?><EnumerationResults ContainerName="box">{page}</EnumerationResults>'
            return 200, {"Content-Type": "application/xml"}, xml.encode()
        if not url.path.endswith("/a.bin"):
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        self.gets += request.command == "GET"
        if self.is_archived and request.command == "GET":
            xml = b"<Error><Code>BlobArchived</Code><Message>Not permitted on an archived blob.</Message></Error>"
            return 409, {"x-ms-error-code": "BlobArchived", "Content-Type": "application/xml"}, xml
        headers = {"ETag": f'"{self.tag}"', "Last-Modified": DATE, "x-ms-blob-type": "BlockBlob"}
        return ranged(request.headers["x-ms-range"], DATA, headers)


@pytest.fixture
def azure():
    pytest.importorskip("adlfs")
    azure = Azure()
    with web_server(azure.answer) as address:
        storage = Storage({"connection_string": f"AccountName=me;AccountKey=ZHVtbXlrZXk=;BlobEndpoint={address}/me"})
        azure.file = storage.file(*storage.walk("az://box/data"))
        yield azure


def test_a_listed_blob_is_read_until_its_etag_really_changes(azure):
    assert azure.file.read(5, 50).to_pybytes() == DATA[5:50]
    azure.tag = "0x8D2"
    with pytest.raises(FileChanged):
        azure.file.read(5, 50)


def test_an_archived_blob_is_refused_at_once_in_the_stores_words(azure):
    azure.is_archived = True
    with pytest.raises(AccessDenied, match=r"archived blob.*Restore"):
        azure.file.read(5, 50)
    assert azure.gets == 1
