import os
import socket
import sys

import pytest

import riffle
from riffle._ray import roster as _ray_roster
from riffle._transport.discovery import endpoints, may_be_several


@pytest.fixture
def dns(monkeypatch):
    """The names that exist. A number stands for itself."""
    names = {}

    def getaddrinfo(host, port, **_):
        numbers = [host] if ":" in host or host[0].isdigit() else names.get(host)
        if not numbers:
            raise socket.gaierror("no such name")
        return [(None, None, None, "", (number, port)) for number in numbers]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


@pytest.fixture
def watcher(monkeypatch, tmp_path):
    """Stands in for the process that asks Ray. tests/ray/ runs the real one."""

    class Watcher:
        answer, roster = None, None

        def __init__(self):
            self.starts = []

        def start(self, roster, name, cluster):
            self.roster = roster
            self.starts.append((name, cluster))
            if self.answer is not None:
                roster.write_text(self.answer)

    monkeypatch.setattr(_ray_roster, "_start_watcher", (watcher := Watcher()).start)
    monkeypatch.setattr(_ray_roster, "check_installed", lambda: None)  # only the real watcher needs Ray
    monkeypatch.setattr(_ray_roster, "_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(_ray_roster, "_FRESH_SECONDS", 1000)
    monkeypatch.setenv("RAY_ADDRESS", tmp_path.name)
    return watcher


def targets(address):
    return [endpoint.target for endpoint in endpoints(address)]


def test_a_name_stands_for_each_of_its_addresses_and_certificates_must_match_the_name(dns):
    dns["riffle"] = ["127.0.0.3", "::1", "127.0.0.2", "127.0.0.3"]
    assert targets("riffle:9") == ["ipv4:127.0.0.2:9", "ipv4:127.0.0.3:9"]
    assert {endpoint.host for endpoint in endpoints("riffle:9")} == {"riffle"}


def test_a_list_keeps_its_order_and_leaves_out_repeats_and_unknown_names(dns):
    listed = "127.0.0.2, unix:/run/r.sock,,gone:1,[::1]:5,127.0.0.2"
    assert targets(listed) == ["ipv4:127.0.0.2:7470", "unix:/run/r.sock", "ipv6:[::1]:5"]


@pytest.mark.parametrize("address", ["host:", "host:0", "host:65536", ":1", "http://host:1", "host:port", "ray:a/b"])
def test_what_is_no_address_is_refused(dns, address):
    with pytest.raises(riffle.RecipeError):
        endpoints(address)


def test_only_names_and_lists_may_be_several():
    assert all(map(may_be_several, ["riffle:1", "127.0.0.1:1,127.0.0.1:2", "ray:riffle", "ray:riffle@head:6379"]))
    assert not any(map(may_be_several, ["localhost:1", "127.0.0.1:1", "[::1]:1", "unix:/run/r.sock"]))


def test_a_host_may_be_called_ray(dns):
    dns["ray"] = ["127.0.0.2"]
    assert targets("ray:7470") == targets("ray") == ["ipv4:127.0.0.2:7470"]


def test_replicas_on_ray_are_read_from_one_watchers_roster_and_carry_their_name(dns, watcher):
    watcher.answer = "127.0.0.2:1 127.0.0.3:2"
    assert targets("ray:corpus@head:6379") == ["ipv4:127.0.0.2:1", "ipv4:127.0.0.3:2"]
    assert {endpoint.host for endpoint in endpoints("ray:corpus@head:6379")} == {"corpus"}
    assert watcher.starts == [("corpus", "head:6379")]


def test_while_ray_is_silent_the_last_roster_holds_and_a_new_watcher_is_started(dns, watcher):
    assert targets("ray:corpus") == []
    watcher.roster.write_text("127.0.0.2:1")
    os.utime(watcher.roster, (0, 0))
    assert targets("ray:corpus") == ["ipv4:127.0.0.2:1"]
    assert watcher.starts == [("corpus", os.environ["RAY_ADDRESS"])] * 2


def test_without_ray_its_addresses_give_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(riffle.RecipeError, match=r'pip install "riffle-data\[ray\]"'):
        endpoints("ray:corpus")
