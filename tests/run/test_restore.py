import shutil

import pytest
import torch

import drawbar
from drawbar import checkpoint
from drawbar.folder import committed_steps, step_name
from tests.ranks import run_ranks
from tests.run.support import Agent, Training, checkpointing, rank


def attempt(root, steps, training=None, **settings):
    training = training or Training()
    with Agent(checkpointing(root, **settings)) as agent, drawbar.Run(**training.state) as run:
        for _ in run.steps(steps):
            training.step()
    return agent.state.resumed, training.weights()


@pytest.fixture
def folder(tmp_path):
    attempt(tmp_path, 6, every_steps=2)
    return tmp_path / "team/job"


def flip_a_bit(saved):
    shard = next(saved.glob("*.safetensors"))
    data = bytearray(shard.read_bytes())
    data[-5] ^= 1
    shard.write_bytes(data)


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("step-*/*")}


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda saved: (saved / "manifest.json").unlink(),
        lambda saved: next(saved.glob("*.safetensors")).write_bytes(b""),
        lambda saved: shutil.copytree(saved.with_name(step_name(2)), saved, dirs_exist_ok=True),
    ],
    ids=["a flipped bit", "no manifest", "an empty shard", "another step's files"],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_it_used(tmp_path, folder, damage):
    damage(folder / step_name(6))
    resumed, weights = attempt(tmp_path, 8, every_steps=2)
    assert (resumed.step, resumed.path) == (4, "team/job/step-000000004")
    assert "step-000000006 is damaged" in resumed.note
    assert weights == attempt(tmp_path / "undisturbed", 8)[1]
    assert sorted(path.name for path in (folder / "set-aside").iterdir()) == [
        "step-000000006-damaged-2",
        "step-000000006-damaged-2.txt",
    ]


def test_with_all_checkpoints_damaged_the_job_fails_on_every_retry(tmp_path, folder):
    for step in committed_steps(folder):
        flip_a_bit(folder / step_name(step))
    before = contents(folder)
    for _ in range(2):
        with pytest.raises(drawbar.FatalError, match=r"CheckpointsDamaged.*3 in all"):
            attempt(tmp_path, 8)
    assert contents(folder) == before


def test_a_checkpoint_of_another_model_is_fatal_and_stays_where_it_is(tmp_path, folder):
    with pytest.raises(drawbar.FatalError, match="CheckpointMismatch"):
        attempt(tmp_path, 8, Training(model=torch.nn.Linear(7, 1)))
    assert committed_steps(folder) == [2, 4, 6]


def test_rewinding_happens_once_per_value_and_loses_nothing(tmp_path, folder):
    resumed, _ = attempt(tmp_path, 5, rewind_to=2)
    assert (resumed.step, committed_steps(folder)) == (2, [2, 5])
    assert "rewound to step 2" in resumed.note
    assert checkpoint.verify(folder / "set-aside/step-000000006-rewound-2").step == 6
    assert attempt(tmp_path, 7, rewind_to=2)[0].step == 5
    assert attempt(tmp_path, 7, rewind_to=5)[0].step == 5
    assert attempt(tmp_path, 1, rewind_to=0)[0].path is None


def test_rewinding_to_a_step_with_no_checkpoint_lists_those_there_are(tmp_path, folder):
    before = contents(folder)
    for _ in range(2):
        with pytest.raises(drawbar.FatalError, match=r"rewindTo is 3, .* only at steps 2, 4, 6"):
            attempt(tmp_path, 8, rewind_to=3)
    assert contents(folder) == before


def test_a_rewind_to_what_cannot_be_loaded_moves_nothing(tmp_path, folder):
    flip_a_bit(folder / step_name(2))
    before = contents(folder)
    with pytest.raises(drawbar.FatalError, match=r"up to step 2 is damaged .* change rewindTo"):
        attempt(tmp_path, 8, rewind_to=2)
    with pytest.raises(drawbar.FatalError, match="CheckpointMismatch"):
        attempt(tmp_path, 8, Training(model=torch.nn.Linear(7, 1)), rewind_to=4)
    with pytest.raises(drawbar.FatalError, match="rewindTo would set team/job/step-000000004 aside"):
        attempt(tmp_path, 8, rewind_to=0, init_from="team/job/step-000000004")
    assert contents(folder) == before
    assert attempt(tmp_path, 8, rewind_to=4)[0].step == 4


def test_a_rewind_can_be_repeated_when_no_checkpoint_loads(tmp_path):
    attempt(tmp_path, 2, rewind_to=0)
    other = Training(model=torch.nn.Linear(7, 1))
    with pytest.raises(drawbar.FatalError, match="CheckpointMismatch"):
        attempt(tmp_path, 2, other)
    assert attempt(tmp_path, 2, other, rewind_to=0)[0].path is None


def start_as_an_edit_reaches_one_rank(root):
    return attempt(root, 1, rewind_to=0 if rank() else None)[0].step


def test_ranks_that_disagree_on_a_rewind_do_not_hang(tmp_path):
    assert run_ranks(2, start_as_an_edit_reaches_one_rank, tmp_path, timeout=60) == [0, 0]


def open_with_a_script(folder):
    with drawbar.Run(directory=folder, **Training().state):
        pass


def remove_the_epoch(folder):
    shutil.rmtree(next(folder.glob("epoch-*")))


@pytest.mark.parametrize("meanwhile", [open_with_a_script, remove_the_epoch])
def test_a_rewind_that_stays_in_the_manifest_never_acts_again(tmp_path, folder, meanwhile):
    attempt(tmp_path, 3, rewind_to=0)
    meanwhile(folder)
    assert attempt(tmp_path, 4, rewind_to=0, job_uid="uid-2")[0].step == 3


def test_a_job_in_a_copied_folder_hears_that_its_rewind_is_spent(tmp_path, folder):
    attempt(tmp_path, 5, rewind_to=2)
    assert not attempt(tmp_path, 5, rewind_to=2)[0].note
    shutil.copytree(folder, tmp_path / "fork")
    resumed, _ = attempt(tmp_path, 5, rewind_to=2, folder="fork", job="a/fork", job_uid="b")
    assert (resumed.step, "rewindTo 2 has been applied" in resumed.note) == (5, True)


def test_a_checkpoint_is_not_taken_for_a_folder_of_them(folder):
    before = sorted((folder / step_name(6)).iterdir())
    with pytest.raises(drawbar.FatalError, match="FolderIsCheckpoint"):
        open_with_a_script(folder / step_name(6))
    assert sorted((folder / step_name(6)).iterdir()) == before


def test_a_start_from_nothing_beside_a_misnamed_checkpoint_says_so(tmp_path, folder):
    shutil.copytree(folder / step_name(6), tmp_path / "new/step-6")
    assert "step-6 is a checkpoint, but not named like" in attempt(tmp_path, 1, folder="new")[0].note


def test_a_later_step_that_is_copied_in_does_not_push_out_the_jobs_own(tmp_path, folder, capsys):
    with Agent(checkpointing(tmp_path, every_steps=1, keep_last=1)), drawbar.Run(**Training().state) as run:
        (folder / step_name(900)).mkdir()
        list(run.steps(9))
    assert committed_steps(folder) == [9, 900]
    assert capsys.readouterr().err.count("step-000000900 was put into team/job") == 1


def test_init_from_that_leaves_no_step_to_make_says_so(tmp_path, folder, capsys):
    attempt(tmp_path, 7, folder="on", init_from="team/job/step-000000006")
    attempt(tmp_path, 6)
    assert "no step was made" not in capsys.readouterr().err
    attempt(tmp_path, 6, folder="idle", init_from="team/job/step-000000006")
    assert "no step was made, as initFrom starts at step 6" in capsys.readouterr().err


def test_init_from_a_models_folder_is_not_called_damaged(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    with pytest.raises(drawbar.FatalError, match=r"BadInitFrom.*model\.pretrained"):
        attempt(tmp_path, 1, init_from="model")


def test_init_from_counts_only_while_the_job_has_no_checkpoint(tmp_path, folder):
    branch = {"folder": "branch", "job": "a/b", "job_uid": "b", "init_from": "team/job/step-000000004"}
    resumed, weights = attempt(tmp_path, 6, **branch)
    assert (resumed.step, resumed.path) == (4, "team/job/step-000000004")
    assert weights == attempt(tmp_path, 6)[1]
    assert attempt(tmp_path, 7, **branch)[0].path == "branch/step-000000006"


def test_weights_only_starts_at_step_zero_with_a_fresh_optimizer(tmp_path, folder):
    training = Training()
    base = {"init_from": "team/job/step-000000006", "init_weights_only": True}
    resumed, weights = attempt(tmp_path, 0, training, folder="branch", **base)
    assert (resumed.step, weights) == (0, attempt(tmp_path, 6)[1])
    assert not training.optimizer.state


def test_init_from_takes_a_checkpoint_saved_with_no_run(tmp_path):
    saved = Training()
    saved.step()
    checkpoint.save(saved.state, tmp_path / "base", step=1)
    assert attempt(tmp_path, 1, init_from="base")[1] == saved.weights()


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("nowhere", "no folder"),
        ("team/job", "such as step-000000006"),
        ("team/job/step-000000002", "damaged"),
    ],
)
def test_a_bad_init_from_is_fatal_and_changes_nothing(tmp_path, folder, path, complaint):
    flip_a_bit(folder / step_name(2))
    with pytest.raises(drawbar.FatalError, match=f"BadInitFrom.*{complaint}"):
        attempt(tmp_path, 8, folder="branch", init_from=path)
    assert committed_steps(folder) == [2, 4, 6]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_required_gds_that_is_not_proven_fails_before_the_first_step(tmp_path):
    with pytest.raises(drawbar.FatalError, match=r"GdsUnproven: placement\.gds is Required: .*(GPU|CUDA)"):
        attempt(tmp_path, 0, gds="Required")
