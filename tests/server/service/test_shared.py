import pytest

import riffle
from riffle_server.service.shared import Settings

TLS = {"tls_cert": "cert", "tls_key": "key"}


# Settings are only values: nothing in these tests binds or looks up an address.
@pytest.mark.parametrize("flag", ["listen", "metrics"])
@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "riffle.invalid:1", "127.0.0.1.invalid:1"])
def test_listening_beyond_loopback_needs_tls_and_identity_or_insecure(flag, address):
    for too_little in [{}, TLS, {"access": "access"}]:
        with pytest.raises(riffle.RecipeError, match=f"--{flag} .*--insecure"):
            Settings(["recipes"], **{flag: address}, **too_little)
    for enough in [TLS | {"access": "access"}, TLS | {"client_ca": "ca"}]:
        assert Settings(["recipes"], **{flag: address}, **enough).exposure() is None
    assert address in Settings(["recipes"], **{flag: address}, insecure=True).exposure()


@pytest.mark.parametrize("address", ["127.0.0.1:0", "127.8.0.1:1", "localhost:1", "[::1]:1", "unix:/run/riffle"])
def test_loopback_needs_no_guard(address):
    assert Settings(["recipes"], address, metrics=address).exposure() is None


@pytest.mark.parametrize(
    "flags",
    [{"listen": text} for text in ("7470", ":7470", "localhost", "localhost:65536", "unix:", "http://localhost:1")]
    + [{"tls_cert": "cert"}, {"tls_key": "key"}, {"client_ca": "ca"}],
    ids=str,
)
def test_a_wrong_flag_is_named(flags):
    with pytest.raises(riffle.RecipeError, match="--" + next(iter(flags)).replace("_", "-")):
        Settings(["recipes"], **flags)
