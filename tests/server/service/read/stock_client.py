"""A client written from proto/ alone. It runs with the stubs that protoc makes, and with none of Riffle's code.

Usage: stock_client.py ADDRESS RECIPE BATCH_SIZE STEPS [CHECKPOINT]. It prints each batch as a line of JSON.
"""

import base64
import hashlib
import json
import queue
import sys
from itertools import islice

import grpc
import pyarrow as pa

from riffle.v1 import checkpoint_pb2
from riffle.v1 import riffle_pb2 as pb


def as_text(checkpoint):
    body = checkpoint.SerializeToString()
    return "riffle1_" + base64.urlsafe_b64encode(body + hashlib.sha256(body).digest()[:6]).decode().rstrip("=")


def from_text(text):
    return checkpoint_pb2.Checkpoint.FromString(base64.urlsafe_b64decode(text.removeprefix("riffle1_") + "==")[:-6])


def expand(row, length, shift):
    lengths = row.pop("riffle.segment_lengths")
    real, padding = sum(lengths), [0] * length
    sample = {name: values[:length] for name, values in row.items()}
    sample["segment_ids"] = ([number for number, size in enumerate(lengths, 1) for _ in range(size)] + padding)[:length]
    sample["position_ids"] = ([at for size in lengths for at in range(size)] + padding)[:length]
    mask, labels = row.get("loss_mask", [1] * (length + shift)), row.get("labels", row["input_ids"])
    sample["loss_mask"] = [(i + shift < real) * mask[i + shift] for i in range(length)]
    if shift or "labels" in row:
        sample["labels"] = [labels[i + shift] if i + shift < real else -100 for i in range(length)]
    return sample


def samples_in(data):
    table = pa.ipc.open_stream(data).read_next_batch()
    if packing := (table.schema.metadata or {}).get(b"riffle.packing"):
        length, shift, _ = map(int, packing.split())
        return [expand(row, length, shift) for row in table.to_pylist()]
    return table.to_pylist()


def batches(replies, send):
    opened = next(reply.opened for reply in replies if reply.HasField("opened"))
    latest = opened.checkpoint
    send(pb.Request(start=pb.Start(span_steps=2)))
    for span in (reply.span for reply in replies if reply.HasField("span")):
        (table,), data = span.tables, b""
        while len(data) < table.size:
            data += next(replies).data
        samples, first = samples_in(data), 0
        sources = [int.from_bytes(table.sources[at : at + 4], "little") for at in range(0, len(table.sources), 4)]
        latest = span.checkpoint if span.HasField("checkpoint") else latest
        for number, (rows, end) in enumerate(zip(span.rows, span.ends, strict=True)):
            after = checkpoint_pb2.Checkpoint.FromString(latest.SerializeToString())
            if not (span.ends_epoch and number == len(span.rows) - 1):
                after.step, after.position = span.first_step + number + 1, end
            names = [opened.sources[source].name for source in sources[first : first + rows]]
            yield {"rows": samples[first : first + rows], "source": names, "checkpoint": as_text(after)}
            first += rows
        send(pb.Request(ack=pb.Ack(step=span.first_step + len(span.rows), spans=1)))


def main(address, recipe, batch_size, steps, checkpoint=None):
    request = pb.Open(recipe=pb.RecipeRef(name=recipe), split="train", batch_size=int(batch_size), world_size=1)
    if checkpoint:
        request.checkpoint.CopyFrom(from_text(checkpoint))
    requests = queue.SimpleQueue()
    requests.put(pb.Request(open=request))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        read = channel.stream_stream("/riffle.v1.Riffle/Read", pb.Request.SerializeToString, pb.Reply.FromString)
        replies = read(iter(requests.get, None), timeout=100)
        for batch in islice(batches(replies, requests.put), int(steps)):
            print(json.dumps(batch))
        requests.put(None)


if __name__ == "__main__":
    main(*sys.argv[1:])
