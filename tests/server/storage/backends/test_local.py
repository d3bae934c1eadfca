import errno
import os

import psutil
import pytest

from riffle import AccessDenied, DataError, Unavailable
from riffle_server.storage.access import Storage
from riffle_server.storage.counters import COUNTERS
from riffle_server.storage.files import FileChanged


def listed(path, data=b"0123456789", mapped=False):
    path.write_bytes(data)
    storage = Storage(mapped=mapped)
    return storage.file(storage.stat(str(path)))


@pytest.mark.parametrize("mapped", [False, True])
def test_a_replacement_with_the_same_size_and_time_is_noticed(tmp_path, mapped):
    file = listed(tmp_path / "a", mapped=mapped)
    file.read(0, 4)
    (tmp_path / "b").write_bytes(b"abcdefghij")
    os.utime(tmp_path / "b", ns=(0, (tmp_path / "a").stat().st_mtime_ns))
    (tmp_path / "b").replace(tmp_path / "a")
    with pytest.raises(FileChanged):
        file.read(0, 4)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_truncated_file_has_changed(tmp_path, mapped):
    file = listed(tmp_path / "a", mapped=mapped)
    file.read(0, 4)
    os.truncate(tmp_path / "a", 2)
    with pytest.raises(FileChanged):
        file.read(0, 10)


@pytest.mark.parametrize("mapped", [False, True])
def test_each_file_is_opened_once_and_few_stay_open(tmp_path, mapped):
    descriptors, opens = psutil.Process().num_fds(), COUNTERS.opens
    files = [listed(tmp_path / str(number), mapped=mapped) for number in range(400)]
    kept = [file.read(start, 10) for file in files for start in range(3)]
    assert COUNTERS.opens - opens == 400
    assert psutil.Process().num_fds() - descriptors <= (0 if mapped else 128)
    assert (kept[1].address == kept[0].address + 1) == mapped


def test_links_are_followed_without_looping(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "other").mkdir()
    (tmp_path / "other/a").write_text("a")
    (tmp_path / "data/link").symlink_to(tmp_path / "other")
    (tmp_path / "other/back").symlink_to(tmp_path / "data")
    assert [info.path for info in Storage().walk(f"{tmp_path}/data")] == [f"{tmp_path}/data/link/a"]


@pytest.mark.parametrize("make", [lambda path: path.symlink_to("nowhere"), os.mkfifo])
def test_a_dangling_link_or_a_pipe_is_an_error_unless_skipped(tmp_path, make):
    make(tmp_path / "odd")
    with pytest.raises(DataError, match="odd is a"):
        Storage().walk(str(tmp_path))
    assert Storage().walk(str(tmp_path), skip=lambda name: name == "odd") == []


@pytest.mark.parametrize(("number", "expected"), [(errno.EIO, Unavailable), (errno.EACCES, AccessDenied)])
def test_a_fault_of_the_disk_is_not_a_fault_of_the_data(tmp_path, monkeypatch, number, expected):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    file = listed(tmp_path / "shard")
    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(expected, match="shard"):
        file.read(0, 4)


@pytest.mark.parametrize("mapped", [False, True])
def test_reading_into_memory_checks_and_counts_as_reading_does(tmp_path, mapped):
    file, target, before = listed(tmp_path / "a", mapped=mapped), bytearray(4), COUNTERS.bytes_read
    file.will_read(3, 7)
    file.read_into(3, memoryview(target).cast("H"))
    assert (target, COUNTERS.bytes_read - before) == (b"3456", 4)
    with pytest.raises(DataError, match="bytes 7 to 11"):
        file.read_into(7, memoryview(target))
    (tmp_path / "a").unlink()
    with pytest.raises(FileChanged):
        file.read_into(0, memoryview(target))
    file.will_read(0, 4)
