from riffle_server.service.state import Resources


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RIFFLE_CACHE", "~/scratch")
    assert Resources.of().cache == tmp_path / "scratch"
