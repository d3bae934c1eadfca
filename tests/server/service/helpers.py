"""Small recipes, and plain ways to talk to a server."""

import contextlib
import json
import queue
import time
import urllib.request
from itertools import chain, islice, repeat

import grpc

from riffle import Server
from riffle._transport.channel import call_once
from riffle._transport.discovery import endpoints
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.monitoring.report import report_of
from tests.support.servers import write_recipe

SIZES = {"web": 30, "code": 10}


def write_rows(path, numbers, source="web"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"id": f"{source}-{number}"}) + "\n" for number in numbers))


def write_recipes(folder, *names, **settings):
    """Gives the folder to serve. Each recipe mixes the sources of SIZES, in short epochs, which keep spans small."""
    for source, size in SIZES.items():
        if not (folder / source).exists():
            write_rows(folder / source / "part-1.jsonl", range(size), source)
    sources = [
        {"name": "web", "path": folder / "web", "weight": 3},
        {"name": "code", "path": folder / "code", "weight": 2},
    ]
    for name in names:
        write_recipe(folder / "recipes" / f"{name}.yaml", {"sources": sources, "epoch": 240, **settings})
    return folder / "recipes"


def take(stream, steps):
    return [each for batch in islice(chain.from_iterable(repeat(stream)), steps) for each in batch["id"]]


def ask(server, method, request, reply):
    server = server if isinstance(server, Server) else Server(server)
    return call_once(server, endpoints(server.address)[0], method, request, reply, 60)


def status(server, stored_jobs=100):
    return report_of(ask(server, "Status", pb.StatusRequest(stored_jobs=stored_jobs), pb.StatusReply))


def job_in(report, name):
    return next((job for job in report["jobs"] if job["job"] == name), None)


def eventually(holds):
    deadline = time.monotonic() + 60
    while not (result := holds()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.1)
    return result


def announced(server, what):
    """The next address that the server printed after its own."""
    line = server.process.stdout.readline()
    assert line.startswith(f"{what} on ")
    return line.split()[-1]


def get(url, authorization=None, context=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    request = urllib.request.Request(url, headers={"Authorization": authorization} if authorization else {})
    with opener.open(request, timeout=60) as response:
        return response.read().decode(), response.headers


def plain_channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


@contextlib.contextmanager
def raw_read(address, *requests, later=()):
    """A Read call that sends messages or bytes, then the messages `later` once it is open, and then nothing."""
    outbox = queue.SimpleQueue()
    for request in requests:
        outbox.put(request if isinstance(request, bytes) else request.SerializeToString())
    with plain_channel(address) as channel:
        read = channel.stream_stream("/riffle.v1.Riffle/Read", response_deserializer=pb.Reply.FromString)
        try:
            call = read(iter(outbox.get, None), timeout=100)
            while later and not next(call).HasField("opened"):
                pass
            for request in later:
                outbox.put(request.SerializeToString())
            yield call
        finally:
            outbox.put(None)


def open_request(**fields):
    defaults = {"recipe": pb.RecipeRef(name="mix"), "split": "train", "batch_size": 2, "world_size": 1}
    return pb.Request(open=pb.Open(**defaults | fields))
