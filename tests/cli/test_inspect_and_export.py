import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from drawbar.checkpoint import save
from drawbar_cli.app import app

SHARD = "rank-00000.safetensors"


def drawbar(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def job(tmp_path):
    for step in (5, 10):
        weights = {"w": torch.full((1024, 512), float(step))}
        save({"model": weights}, tmp_path / f"job/step-{step:09d}", step=step)
    return tmp_path / "job"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def states(result):
    return [checkpoint["state"] for checkpoint in json.loads(result.stdout)["checkpoints"]]


def test_inspect_lists_a_jobs_checkpoints_oldest_first(job):
    (job / "set-aside/step-000000015-damaged").mkdir(parents=True)
    result = drawbar("inspect", job)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert [(row[0], row[1], *row[3:6], row[7]) for row in rows[1:3]] == [
        ("step-000000005", "5", "1", "2.0", "MiB", "complete"),
        ("step-000000010", "10", "1", "2.0", "MiB", "complete"),
    ]
    assert rows[3] == ["In", "set-aside/:", "step-000000015-damaged"]


def test_verify_finds_a_flipped_bit_that_a_listing_does_not(job):
    flip_a_bit(job / "step-000000010" / SHARD)
    assert states(drawbar("inspect", job, "-o", "json")) == ["complete", "complete"]
    result = drawbar("inspect", job, "--verify", "-o", "json")
    assert (result.exit_code, states(result)) == (1, ["verified", "damaged"])
    assert f"step-000000010/{SHARD} fails its checksum in the block at byte 2,097,152" in result.stderr


def test_a_renamed_step_is_damaged_only_where_a_job_would_refuse_it(job):
    (job / "step-000000010").rename(job / "step-000000020")
    assert drawbar("inspect", job).exit_code == 0
    (job / "epoch-000000001").mkdir()
    result = drawbar("inspect", job, "-o", "json")
    assert (states(result), "manifest of step 10" in result.stderr) == (["complete", "damaged"], True)


@pytest.mark.parametrize("name", [SHARD, "manifest.json"])
def test_a_listing_finds_a_missing_file(job, name):
    (job / "step-000000005" / name).unlink()
    for folder in (job, job / "step-000000005"):
        result = drawbar("inspect", folder)
        assert result.exit_code == 1
        assert f"{name} is missing" in result.stderr


def test_names_from_the_disk_and_the_manifest_stay_text(tmp_path):
    save({"\x1b[2J": torch.ones(2, 3)}, tmp_path / "a\x1b[31m")
    shown = (
        drawbar("inspect", tmp_path).stdout + drawbar("inspect", tmp_path / "a\x1b[31m", "--tensors").stdout
    )
    assert r"a\x1b[31m" in shown
    assert shown.splitlines()[-1].split() == [r"\x1b[2J", "float32", "[2,", "3]", "1"]


def test_a_folder_with_no_checkpoints_is_bad_input(tmp_path):
    for arguments in (["inspect", tmp_path], ["export", tmp_path, tmp_path / "out"]):
        result = drawbar(*arguments)
        assert result.exit_code == 2
        assert "a checkpoint" in result.stderr


def test_inspect_needs_no_torch(job):
    script = "import sys; sys.modules['torch'] = None; from drawbar_cli.app import app; app()"
    shown = subprocess.check_output([sys.executable, "-c", script, "inspect", job, "--verify"], text=True)
    assert shown.count("verified") == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_export_takes_a_jobs_newest_checkpoint_and_the_config_that_is_given(job, tmp_path, encoding):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}\r\n', encoding)
    result = drawbar("export", job, tmp_path / "out", "--config", tmp_path, "--dtype", "float16")
    assert result.exit_code == 0
    assert torch.equal(
        load_file(tmp_path / "out/model.safetensors")["w"], torch.full((1024, 512), 10.0).half()
    )
    assert json.loads((tmp_path / "out/config.json").read_text()) == {
        "model_type": "llama",
        "dtype": "float16",
    }


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (None, [], "give the model's config.json"),
        ("model_type: llama", [], "cannot be read as JSON"),
        ("[]", [], "has no model_type"),
        ('{"model_type": "llama"}', ["--key", "net"], "the keys are ['model']"),
        ('{"model_type": "gpt2"}', ["--published"], "GPT2LMHeadModel has no weight w"),
    ],
)
def test_export_says_what_it_lacks(job, tmp_path, config, options, message):
    if config:
        (tmp_path / "config.json").write_text(config)
        options = [*options, "--config", tmp_path / "config.json"]
    result = drawbar("export", job, tmp_path / "out", *options)
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert message in result.stderr


def test_export_refuses_a_damaged_checkpoint(job, tmp_path):
    flip_a_bit(job / "step-000000010" / SHARD)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    result = drawbar("export", job, tmp_path / "out", "--config", tmp_path)
    assert (result.exit_code, (tmp_path / "out").exists()) == (1, False)


@pytest.mark.parametrize("above", ["volume", "volume/team"])
def test_a_folder_above_a_jobs_is_answered_with_the_jobs(job, tmp_path, above):
    (tmp_path / "volume/team").mkdir(parents=True)
    job = job.rename(tmp_path / "volume/team/job")
    for result in drawbar("inspect", tmp_path / above), drawbar("export", tmp_path / above, tmp_path / "out"):
        assert (result.exit_code, f"such as {job}" in result.stderr) == (2, True)
