import random
import socket
import ssl
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from riffle import AccessDenied, RecipeError, Unavailable
from riffle_server.storage.access import Storage
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.files import FileChanged, MaybeMissing
from tests.cases.streams import in_order, recipe_of, write, write_jsonl
from tests.support.s3 import KEY, SECRET, SPARE_KEY, SPARE_SECRET
from tests.support.s3_proxy import FAULTS, S3Proxy
from tests.support.token_files import write_megatron

DATA = random.Random(0).randbytes(200_000)


@pytest.fixture
def url(s3):
    url = s3.new_prefix() + "/shard.bin"
    s3.put(url, DATA)
    return url


@pytest.fixture
def proxy(s3):
    with S3Proxy(s3, seed=1, delay_seconds=0.01) as proxy:
        yield proxy


@pytest.fixture
def no_keys(monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))


def opened(url, options):
    storage = Storage(options)
    return storage.file(storage.stat(url))


def test_a_listing_and_each_read_cost_one_request(s3, proxy, url):
    s3.put(url.replace("shard.bin", "marker/"), b"")
    s3.put(url.replace("shard.bin", "old_$folder$"), b"")
    storage = Storage(proxy.options)
    [info] = storage.walk(url.removesuffix("shard.bin"))
    assert proxy.requests == 1
    before = proxy.bytes_sent
    assert [storage.file(info).read(n, n + 10).to_pybytes() for n in range(3)] == [DATA[n : n + 10] for n in range(3)]
    assert (proxy.requests, proxy.bytes_sent - before) == (4, 30)


def test_passing_faults_change_no_byte(proxy, url):
    proxy.rates.update(throttle=0.2, delay=0.05, reset=0.1, cut=0.15)
    retries = COUNTERS.retries
    storage = Storage(proxy.options)
    listings = [storage.walk(url.removesuffix("shard.bin")) for _ in range(8)]
    assert listings == [[storage.stat(url)]] * 8
    file = storage.file(listings[0][0])
    starts = range(0, 100_000, 1000)
    with ThreadPoolExecutor(16) as pool:
        got = list(pool.map(lambda start: file.read(start, start + 90_000).to_pybytes(), starts))
    assert got == [DATA[start : start + 90_000] for start in starts]
    assert proxy.faults.keys() == set(FAULTS)
    assert COUNTERS.retries > retries


@pytest.mark.parametrize("reads_before", [0, 1])
@pytest.mark.parametrize("fault", ["throttle", "reset", "cut"])
def test_a_lasting_fault_is_unavailable_and_names_the_file(proxy, url, monkeypatch, fault, reads_before):
    file = opened(url, proxy.options)
    for _ in range(reads_before):
        file.read(0, 1)
    monkeypatch.setenv("RIFFLE_STORAGE_PATIENCE", "0.1")
    proxy.rates[fault] = 1
    with pytest.raises(Unavailable, match=url):
        file.read(0, 1000)
    proxy.rates.clear()
    assert file.read(0, 1000).to_pybytes() == DATA[:1000]


def test_an_overwrite_of_the_same_size_is_noticed_by_the_first_read(s3, proxy, url):
    file = opened(url, proxy.options)
    s3.put(url, DATA[::-1])
    with pytest.raises(FileChanged, match=url):
        file.read(0, 10)


def test_an_object_uploaded_in_parts_is_read(s3):
    url = s3.new_prefix() + "/parts.bin"
    address = dict(zip(("Bucket", "Key"), url.split("/", 3)[2:], strict=True))
    address["UploadId"] = s3.client.create_multipart_upload(**address)["UploadId"]
    parts = [
        {"PartNumber": number, "ETag": s3.client.upload_part(**address, PartNumber=number, Body=body)["ETag"]}
        for number, body in [(1, bytes(5 << 20)), (2, DATA)]
    ]
    s3.client.complete_multipart_upload(**address, MultipartUpload={"Parts": parts})
    storage = Storage(s3.options)
    file = storage.file(*storage.walk(url.removesuffix("parts.bin")))
    file.check()
    assert file.read((5 << 20) - 1, file.size).to_pybytes() == b"\0" + DATA


@pytest.mark.parametrize("use", ["read", "check"])
@pytest.mark.parametrize("source", ["file", "process"])
def test_a_new_key_is_picked_up_when_the_old_one_expires(proxy, url, tmp_path, no_keys, source, use):
    def offer(key, secret):
        if source == "file":
            text = f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n"
        else:
            text = f'{{"Version": 1, "AccessKeyId": "{key}", "SecretAccessKey": "{secret}"}}'
        (tmp_path / "new").write_text(text)
        (tmp_path / "new").replace(tmp_path / ("credentials" if source == "file" else "key.json"))

    if source == "process":
        command = f"{sys.executable} -S -c \"print(open('{tmp_path}/key.json').read())\""
        (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    offer(KEY, SECRET)
    file = opened(url, {"endpoint_url": proxy.endpoint})
    file.read(0, 1)
    proxy.expired_keys.add(KEY)
    threading.Timer(0.4, offer, (SPARE_KEY, SPARE_SECRET)).start()
    if use == "check":
        file.check()
    assert file.read(5, 50).to_pybytes() == DATA[5:50]
    assert proxy.faults["expired"]


def test_a_wrong_secret_is_denied_and_never_shown(s3, proxy, url):
    if not s3.is_real:
        pytest.skip("moto accepts any secret")
    secret = "wrong-" + "hunter2"
    storage = Storage(proxy.options | {"secret": secret})
    file = storage.file(Storage(s3.options).stat(url))
    for use in (lambda: storage.stat(url), lambda: storage.walk(url), lambda: file.read(0, 1)):
        with pytest.raises(AccessDenied, match=url) as caught:
            use()
        assert caught.value.__context__ is None
        assert secret not in "".join(traceback.format_exception(caught.value))
    assert proxy.requests <= 12


def test_having_no_credentials_is_denied_with_the_fix(s3, url, no_keys):
    with pytest.raises(AccessDenied, match="anon: true"):
        Storage({"endpoint_url": s3.endpoint}).stat(url)


def test_a_listing_does_not_wait_long_for_an_endpoint_that_is_not_there(s3):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(Unavailable, match=f"{endpoint}.*Check the address"):
            Storage(s3.options | {"endpoint_url": endpoint}).walk("s3://bucket/data")


def test_options_may_be_nested_as_s3fs_allows(s3, url):
    options = {
        "client_kwargs": {"endpoint_url": s3.endpoint, "aws_access_key_id": KEY, "aws_secret_access_key": SECRET},
        "config_kwargs": {"s3": {"addressing_style": "path"}},
        "requester_pays": True,
        "default_cache_type": "none",
    }
    file = opened(url, options)
    assert file.read(0, 5).to_pybytes() + file.read(5, 9).to_pybytes() == DATA[:9]


@pytest.mark.parametrize("wrong", [{"endpoint": "x"}, {"endpoint_url": "no url"}, {"profile": "absent"}, {"key": None}])
def test_a_wrong_option_is_a_recipe_error(s3, url, wrong):
    with pytest.raises(RecipeError, match="`storage`"):
        Storage(s3.options | wrong).stat(url)


def test_a_missing_bucket_holds_nothing(s3):
    storage = Storage(s3.options)
    assert (storage.walk("s3://absent"), storage.is_folder("s3://absent"), storage.stat("s3://absent/a")) == (
        [],
        False,
        None,
    )


@pytest.mark.parametrize("given_by", ["verify", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_reads_over_tls_trust_only_the_given_authority(s3, url, tmp_path, monkeypatch, given_by):
    trusted = trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trusted.issue_cert("127.0.0.1").configure_cert(context)
    with S3Proxy(s3, tls=context) as proxy:
        monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
        if given_by == "verify":
            proxy.options["verify"] = str(tmp_path / "ca.pem")
        else:
            monkeypatch.setenv(given_by, str(tmp_path / "ca.pem"))
        file = opened(url, proxy.options)
        assert [file.read(n, 150_000).to_pybytes() for n in range(3)] == [DATA[n:150_000] for n in range(3)]
        trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
        proxy.rates["reset"] = 1  # ends the connection that was made on trust
        monkeypatch.setenv("RIFFLE_STORAGE_PATIENCE", "0.1")
        with pytest.raises(Unavailable):  # on a slow machine, the reset alone uses up the patience
            file.read(0, 10)
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            file.read(0, 10)


@pytest.mark.parametrize(
    ("status", "code", "message", "fix"),
    [
        (403, "InvalidObjectState", "The operation is not valid for the storage class", "Restore"),
        (403, "AccessDenied", "User: me is not authorized to perform: kms:Decrypt on this key", "KMS key"),
        (400, "KMS.DisabledException", "The key is disabled", "KMS key"),
    ],
)
def test_an_archived_or_locked_object_is_refused_at_once_in_the_stores_words(proxy, url, status, code, message, fix):
    file = opened(url, proxy.options)
    proxy.refusals["shard.bin"], before = (status, code, message), proxy.requests
    with pytest.raises(AccessDenied, match=f"{url}.*{message}.*{fix}") as caught:
        file.read(0, 10)
    assert "Check the credentials" not in str(caught.value)
    assert proxy.requests == before + 1
    proxy.refusals.clear()
    assert file.read(0, 10).to_pybytes() == DATA[:10]


def test_without_leave_to_list_a_denied_key_may_be_missing(s3, proxy, url):
    proxy.may_list = False
    storage = Storage(proxy.options)
    s3.put(f"{url}.empty", b"")
    assert (storage.stat(url).size, storage.stat(f"{url}.empty").size) == (len(DATA), 0)
    for look in (storage.stat, storage.is_folder):
        with pytest.raises(MaybeMissing, match=f"{url}.absent"):
            look(f"{url}.absent")


def test_named_files_are_read_without_leave_to_list(s3, proxy, tmp_path, private_server):
    for n in range(20):
        write_jsonl(tmp_path / f"{n:02}.jsonl", [{"n": n}])
    write_megatron(tmp_path / "pair", [[1, 2], [3]])
    write(tmp_path / "tokens.bin", bytes([7, 0, 9, 0]))
    write(tmp_path / "manifest.txt", "00.jsonl\n01.jsonl\n")
    folder, proxy.may_list = s3.upload(tmp_path), False

    def read(path, **source):
        return in_order(recipe_of(f"{folder}/{path}", source, storage=proxy.options))

    assert read("{00..19}.jsonl") == [{"n": n} for n in range(20)]
    assert read("manifest.txt") == [{"n": 0}, {"n": 1}]
    assert read("pair") == [{"input_ids": [1, 2]}, {"input_ids": [3]}]
    assert read("tokens.bin", format={"name": "tokens", "dtype": "uint16"}) == [{"input_ids": [7, 9]}]
    for path, cause in (("{19..20}.jsonl", r"20\.jsonl.*ListBucket"), ("", "ListBucket"), ("*.jsonl", "Cannot list")):
        with pytest.raises(AccessDenied, match=cause):
            read(path)


def test_passing_faults_change_no_byte_over_plain_http(s3, proxy, url):
    signed = s3.client.generate_presigned_url("get_object", {"Bucket": "riffle", "Key": url.split("/", 3)[3]})
    file = opened(signed.replace(s3.endpoint, proxy.endpoint), {})
    proxy.rates.update(throttle=0.15, reset=0.05, cut=0.1)
    assert [file.read(n, 50_000).to_pybytes() for n in range(15)] == [DATA[n:50_000] for n in range(15)]
    assert proxy.faults["throttle"] and proxy.faults["cut"]
    assert file.path.endswith("shard.bin?***")


def test_an_object_is_read_into_memory_of_the_callers(s3, url):
    target = bytearray(100)
    opened(url, s3.options).read_into(50, memoryview(target))
    assert target == DATA[50:150]
