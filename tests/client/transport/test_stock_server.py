"""The client against a server that leaves all encoding to protobuf."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import grpc
import pyarrow as pa
import pytest

import riffle
from riffle.v1 import checkpoint_pb2
from riffle.v1 import riffle_pb2 as pb

TEXTS = ["a" * 3_000_000, "b", "c" * 500]
WAITS = [pb.Reply(progress=pb.Progress()), pb.Reply(warning="The disk is full."), pb.Reply()]


def table_bytes():
    sink, table = pa.BufferOutputStream(), pa.record_batch({"text": TEXTS})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_batch(table)
    return sink.getvalue().to_pybytes()


def span_of(size):
    table, after = pb.Table(size=size, sources=bytes(12)), checkpoint_pb2.Checkpoint(step=1, position=3, epoch=1)
    steps = {"positions": [0], "samples": [3], "rows": [3], "ends": [3]}
    return pb.Reply(span=pb.Span(**steps, tables=[table], checkpoint=after, epoch_steps=1, ends_epoch=True))


@contextmanager
def stream_of(replies):
    def read(requests, context):
        next(requests)
        yield pb.Reply(opened=pb.Opened(sources=[pb.SourceInfo(name="web")], epoch_steps=1, span_steps=1))
        next(requests)
        yield from replies
        list(requests)

    handler = grpc.stream_stream_rpc_method_handler(read, pb.Request.FromString, pb.Reply.SerializeToString)
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("riffle.v1.Riffle", {"Read": handler})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with riffle.Stream("mix", 3, server=f"127.0.0.1:{port}") as stream:
            yield stream
    finally:
        server.stop(None).wait()


# Protobuf writes these frames' lengths in one to four bytes.
@pytest.mark.parametrize("cuts", [[], [0, 1, 100, 1000, 100_000]])
@pytest.mark.parametrize("last", [False, None], ids=["more is false", "more is unset"])
def test_data_may_be_cut_anywhere_with_other_replies_between(cuts, last, caplog):
    data = table_bytes()
    *parts, final = (data[start:stop] for start, stop in pairwise([0, *cuts, len(data)]))
    frames = [pb.Reply(more=True, data=part) for part in parts]
    with stream_of([span_of(len(data)), *frames, *WAITS, pb.Reply(more=last, data=final)]) as stream:
        assert [batch["text"] for batch in stream] == [TEXTS]
    assert "The disk is full." in caplog.text


@pytest.mark.parametrize(("error", "word"), [(-1, "more"), (1, "less")])
def test_data_of_another_size_than_its_span_says_is_an_error(error, word):
    data = table_bytes()
    replies = [span_of(len(data) + error), pb.Reply(data=data)] * 2
    with stream_of(replies) as stream, pytest.raises(riffle.RiffleError, match=f"sent {word} data"):
        list(stream)
