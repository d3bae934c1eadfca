import contextlib
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import riffle
from riffle.torch import DataLoader
from tests.frameworks.rows import ids, unbroken
from tests.support.commands import write_rows

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

KINDS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
every_kind = pytest.mark.parametrize("options", KINDS, ids=["no workers", "workers", "persistent workers"])


def test_any_number_of_workers_gives_the_same_batches_and_resumes_any_other(rows, tmp_path):
    recipe = rows(70, 33)
    expected = unbroken(recipe, 10, 22)
    for saving, resuming in [(0, 3), (1, 8), (3, 0), (8, 1)]:
        loader = DataLoader(riffle.Stream(recipe, 10), num_workers=saving)
        assert len(loader) == 11
        assert ids(loader) + ids(loader, 4) == expected[:15]
        torch.save(loader.state_dict(), tmp_path / "state.pt")

        loader = DataLoader(riffle.Stream(recipe, 10), num_workers=resuming)
        loader.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
        assert ids(loader) == expected[15:]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_go_on_from_a_parent_that_has_read(rows, method):
    recipe = rows(50)
    stream = riffle.Stream(recipe, 10)
    first = ids(stream, 1)
    loader = DataLoader(stream, num_workers=2, multiprocessing_context=method, persistent_workers=True)
    assert first + ids(loader) + ids(loader, 2) + ids(stream) == unbroken(recipe, 10, 10)


@every_kind
def test_each_loop_is_a_new_epoch_and_one_left_early_goes_on(rows, options):
    recipe = rows(45)
    loader = DataLoader(riffle.Stream(recipe, 10), **options)
    loops = [ids(loader), ids(loader, 2), ids(loader, 3), ids(loader)]
    assert [len(loop) for loop in loops] == [5, 2, 3, 5]
    assert [step for loop in loops for step in loop] == unbroken(recipe, 10, 15)
    assert loops[0] != loops[3]


@every_kind
def test_a_loop_follows_reweight_seek_and_restore_at_once(rows, options):
    def steer(stream, batches):
        seen = []
        for number, batch in enumerate(batches):
            seen.append((batch.step, batch["id"].tolist(), batch.checkpoint == stream.checkpoint()))
            if number == 2:
                stream.reweight({"s0": 0, "s1": 1})
            elif number == 4:
                stream.seek(9)
            elif number == 6:
                stream.restore(start)
        return seen

    recipe = rows(60, 60)
    alone, stream = riffle.Stream(recipe, 10), riffle.Stream(recipe, 10)
    start = stream.checkpoint()
    seen = steer(stream, DataLoader(stream, **options))
    assert seen == steer(alone, alone)
    assert [step for step, *_ in seen] == [0, 1, 2, 3, 4, 9, 10, *range(12)]
    assert min(seen[3][1]) >= 10_000


@every_kind
def test_an_evaluation_starts_again_in_every_loop(rows, options):
    loader = DataLoader(riffle.Stream(rows(25), 10, evaluation=True), **options)
    whole = [list(range(10)), list(range(10, 20)), list(range(20, 25))]
    assert [ids(loader), ids(loader, 1), ids(loader)] == [whole, whole[:1], whole]


def test_an_older_iterator_goes_on_after_what_a_newer_one_took(rows):
    recipe = rows(80)
    loader = DataLoader(riffle.Stream(recipe, 10), num_workers=2, persistent_workers=True)
    older = iter(loader)
    assert ids(older, 2) + ids(loader, 2) + ids(loader.stream, 1) + ids(older) == unbroken(recipe, 10, 8)


def noisy(batch):
    return os.getpid(), [np.random.default_rng(seed).random() for seed in batch.seed]


def test_transform_runs_in_the_workers_and_its_seeds_survive_a_resume(rows):
    recipe = rows(60)
    whole = [noise for _, noise in DataLoader(riffle.Stream(recipe, 10), noisy)]
    stream = riffle.Stream(recipe, 10, resume=riffle.Stream(recipe, 10).batch_at(1).checkpoint)
    processes, noise = zip(*DataLoader(stream, noisy, num_workers=2), strict=True)
    assert list(noise) == whole[2:]
    assert len(set(processes) - {os.getpid()}) == 2


@every_kind
def test_a_batch_whose_transform_failed_is_not_counted(rows, options, tmp_path):
    def transform(batch):
        if batch.step == 2 and not (tmp_path / "mended").exists():
            raise riffle.DataError("a bad picture")
        return batch

    recipe = rows(50)
    loader = DataLoader(riffle.Stream(recipe, 10), transform, **options)
    with pytest.raises(riffle.DataError, match="a bad picture"):
        list(loader)
    (tmp_path / "mended").touch()
    assert ids(loader) == unbroken(recipe, 10, 5)[2:]


class Picky(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} in {where}")


@every_kind
def test_a_loop_that_catches_a_transform_s_error_goes_on_with_the_next_batch(rows, options):
    errors = {0: KeyError("image"), 2: StopIteration(), 3: Picky("a crack", "a picture"), 6: ValueError("the last")}

    def transform(batch):
        if batch.step in errors:
            raise errors[batch.step]
        return batch

    recipe, seen = rows(70), []
    expected, loader = unbroken(recipe, 10, 14), DataLoader(riffle.Stream(recipe, 10), transform, **options)
    loop = iter(loader)
    for step in range(7):
        if step in errors:
            kind = {2: RuntimeError, 3: RuntimeError if options else Picky}.get(step, type(errors[step]))
            with pytest.raises(kind, match=f"at step {step}"):
                next(loop)
        else:
            seen += ids(loop, 1)
    assert ids(loop) == []
    assert seen + ids(loader) == [batch for step, batch in enumerate(expected) if step not in errors]


KILLED = """
import sys, time, torch, riffle.torch
stream = riffle.Stream(sys.argv[1], 64)
ours = riffle.torch.DataLoader(stream, num_workers=2)
stock = torch.utils.data.DataLoader(riffle.torch.IterableDataset(stream), batch_size=None, num_workers=2)
loops = iter(ours), iter(stock)
for loop in loops * 2:
    next(loop)
time.sleep(0.5)  # the workers get ahead
print(flush=True)
time.sleep(100)
"""


def test_the_workers_and_the_private_server_end_with_a_killed_trainer(tmp_path):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    data = write_rows(tmp_path / "rows.jsonl", [{"text": f"{number:4}" * 512} for number in range(1000)])
    with tempfile.TemporaryDirectory(prefix="rf") as runtime:
        command, env = [sys.executable, "-c", KILLED, data], os.environ | {"XDG_RUNTIME_DIR": runtime}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as trainer:
            try:
                assert trainer.stdout.readline()
                [socket] = Path(runtime).glob("*/*.grpc")
                left = [*psutil.Process(trainer.pid).children(), psutil.Process(int(socket.suffixes[0][1:]))]
            finally:
                trainer.kill()
        assert len(left) >= 5
        deadline = time.monotonic() + 30
        while (left := list(filter(is_alive, left))) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in left:
            process.kill()
    assert left == []


def test_an_error_in_a_worker_keeps_its_type_and_message(rows, tmp_path):
    loader = DataLoader(riffle.Stream(rows(50), 10).for_worker(0, 2), num_workers=1)
    with pytest.raises(riffle.RiffleError, match=r"^this stream is one worker's already"):
        list(loader)


@every_kind
def test_a_loop_leaves_the_global_generator_alone(rows, options):
    before = torch.get_rng_state()
    assert len(ids(DataLoader(riffle.Stream(rows(20), 10), **options))) == 2
    assert torch.equal(torch.get_rng_state(), before)


def test_workers_draw_other_numbers_in_each_epoch_and_on_each_rank(rows):
    recipe = rows(20)
    streams = [riffle.Stream(recipe, 10, rank=rank, world_size=2) for rank in range(2)]
    loaders = [DataLoader(stream, lambda _: torch.rand(()).item(), num_workers=1) for stream in streams]
    assert len({number for loader in loaders * 2 for number in loader}) == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_reaches_tensors_and_keeps_a_batch_a_batch(rows, workers, monkeypatch):
    # With no accelerator there is no pinned memory, so this stand-in marks what would be pinned by its sign.
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    if torch.__version__ < "2.7":  # it asks CUDA alone
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)
    stream = riffle.Stream(rows(3), 3, evaluation=True)
    [tensors] = DataLoader(stream, riffle.Batch.torch, workers, pin_memory=True)
    [batch] = DataLoader(stream, None, workers, pin_memory=True)
    assert tensors["id"].tolist() == batch["id"].tolist() == [0, -1, -2]
    assert batch.position.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": 1},
        {"shuffle": True},
        {"sampler": [0]},
        {"batch_sampler": [[0]]},
        {"drop_last": True},
        {"collate_fn": list},
        {"in_order": False},
    ],
)
def test_options_that_would_change_the_batches_are_refused(rows, option):
    with pytest.raises(riffle.RecipeError, match=f"does not take `{next(iter(option))}`"):
        DataLoader(riffle.Stream(rows(5), 5), **option)


def test_an_endless_loader_has_no_length(rows):
    with pytest.raises(TypeError, match="endless"):
        len(DataLoader(riffle.Stream(rows(5, epoch="endless"), 5)))


def test_few_uneven_shards_give_every_rank_and_worker_its_steps(rows):
    recipe, valid = rows([1, 7, 93]), []
    for rank in range(4):
        stream = riffle.Stream(recipe, 5, rank=rank, world_size=4)
        loader = DataLoader(stream, lambda batch: (os.getpid(), batch["id"][batch.valid].tolist()), num_workers=3)
        processes, batches = zip(*loader, strict=True)
        assert len(batches) == len(loader) == 6
        assert len(set(processes)) == 3
        valid += [row for batch in batches for row in batch]
    assert sorted(valid) == list(range(101))


def test_no_two_workers_draw_the_same_sources(rows):
    recipe, consumers = rows(*[640] * 10), []
    for rank in range(2):
        steps = ids(DataLoader(riffle.Stream(recipe, 8, rank=rank, world_size=2), num_workers=4))
        assert steps == unbroken(recipe, 8, 400, rank=rank, world_size=2)
        consumers += [np.ravel(steps[worker::4]) // 10_000 for worker in range(4)]
    for number, sources in enumerate(consumers):
        assert set(sources) == set(range(10))
        assert all(0.05 < np.mean(sources == others) < 0.15 for others in consumers[:number])


def held():
    gc.collect()
    process = psutil.Process()
    mapped = [line.split()[-2:] for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm" in line]
    return {
        "processes": len(multiprocessing.active_children()) + len(process.children(recursive=True)),
        "threads": process.num_threads(),
        "files and sockets": process.num_fds(),
        "shared memory": len(mapped),
    }


def test_fifty_dropped_loaders_leave_nothing_behind(rows):
    def one_round(number):
        options = {"num_workers": 2, "persistent_workers": bool(number % 2)}
        assert len(ids(DataLoader(riffle.Stream(recipe, 10), riffle.Batch.torch, **options), 3)) == 3

    def growth():
        return {name: count - before[name] for name, count in held().items() if count > before[name]}

    recipe = rows(1000)
    one_round(0)  # gRPC starts its threads once
    before = held()
    for number in range(50):
        one_round(number)
    deadline = time.monotonic() + 30
    while growth() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert growth() == {}


@pytest.mark.parametrize(("module", "package"), [("torch", "torch"), ("hf", "torch"), ("lightning", "lightning")])
def test_a_missing_framework_gives_the_install_command(module, package):
    program = f"import sys; sys.modules[{package!r}] = None; import riffle.{module}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f'pip install "riffle-data[{module}]"' in result.stderr.splitlines()[-1]
