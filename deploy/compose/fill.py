"""Makes the bucket, and puts the shards of recipes/mix.yaml there unless it has them."""

import socket
import time

import s3fs

while True:
    try:
        socket.create_connection(("s3", 8333), timeout=5).close()
        break
    except OSError:
        print("waiting for S3", flush=True)
        time.sleep(1)

s3 = s3fs.S3FileSystem()
if not s3.exists("riffle"):
    s3.mkdir("riffle")
for source, power in (("squares", 2), ("cubes", 3)):
    for shard in range(4):
        if not s3.exists(path := f"riffle/{source}/{shard}.jsonl"):
            numbers = range(shard * 50_000, (shard + 1) * 50_000)
            s3.pipe(path, "".join(f'{{"n": {n}, "power": {n**power}}}\n' for n in numbers).encode())
