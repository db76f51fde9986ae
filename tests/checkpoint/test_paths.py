"""Paths that no shell has expanded."""

from pathlib import Path

from drawbar import checkpoint


def test_a_tilde_means_what_it_does_to_the_scripts_own_checks_and_is_warned_of_once(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for path in ("runs/a", "~/runs/a", "~/b"):
        checkpoint.save({"epoch": 3}, path)
        assert Path(path, "manifest.json").exists()
    assert caplog.messages == [f"Made the folder {tmp_path}/~. For the home folder, use os.path.expanduser"]
