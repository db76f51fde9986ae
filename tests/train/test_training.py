"""Whole jobs on real ranks: `Run`, checkpoints, resumes and the output folder."""

import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from drawbar.checkpoint import read_manifest
from drawbar.checkpoint.model_files import saved_config
from drawbar.folder import Owner, claim, committed_steps
from drawbar.run import Run
from drawbar.train.learner import Learner
from drawbar.train.loop import train
from drawbar.train.origin import origin, require_same_origin
from drawbar.train.output import publish
from drawbar.train.resuming import data_changed, shift_at
from drawbar.train.sources import gather_sources
from tests.ranks import run_ranks
from tests.train.jobs import DROPPING, copy_of_step, one_rank, output, run_job
from tests.train.support import (
    LLAMA,
    MIXTRAL,
    PROSE,
    chat,
    fatal,
    jsonl,
    save_pretrained,
    save_tokenizer,
    train_spec,
    written,
)


@pytest.mark.parametrize(
    ("sharding", "world_size", "worker_size"), [("Replicate", 3, 1), ("Full", 3, 1), ("Hybrid", 6, 2)]
)
def test_a_killed_job_ends_with_the_same_weights_bit_for_bit(tmp_path, sharding, world_size, worker_size):
    spec = train_spec(
        model=DROPPING,
        sharding=sharding,
        steps=6,
        globalBatch=7,
        microBatch=1,
        validation={"everySteps": 3, "batches": 1},
    )
    environment = {"LOCAL_WORLD_SIZE": str(worker_size)}
    calm = run_job(world_size, spec, tmp_path / "calm", environment=environment)
    with pytest.raises(AssertionError, match="ended with exit code"):
        run_job(world_size, spec, tmp_path / "killed", environment=environment, die_at=3)
    assert committed_steps(tmp_path / "killed")[-1] in (2, 4)
    forbid = ["loop.randomize", "corpus.load_tokenizer", "sources.load_tokenizer"]
    resumed = run_job(world_size, spec, tmp_path / "killed", environment=environment, forbid=forbid)
    torch.testing.assert_close(output(tmp_path / "killed"), output(tmp_path / "calm"), rtol=0, atol=0)
    assert (resumed.step, resumed.loss, resumed.validation_loss) == (6, calm.loss, calm.validation_loss)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "job"
    return folder, run_job(2, train_spec(sharding="Full"), folder)


def test_a_job_goes_on_at_another_size_and_sharding(finished, tmp_path):
    folder, progress = finished
    resized = run_job(3, train_spec(sharding="Replicate"), copy_of_step(folder, 2, tmp_path / "job"))
    assert resized.validation_loss == pytest.approx(progress.validation_loss, rel=1e-6)
    torch.testing.assert_close(output(tmp_path / "job"), output(folder))


def test_experts_resume_exactly_and_go_on_when_a_resize_cuts_them_another_way(tmp_path):
    """Two ranks hold two experts each. Three hold a third of each."""
    spec = train_spec(model={"config": MIXTRAL}, sharding="Full", steps=6, optimizer={"learningRate": 0.01})
    calm = run_job(3, spec, tmp_path / "calm")
    run_job(3, spec, copy_of_step(tmp_path / "calm", 2, tmp_path / "same"))
    torch.testing.assert_close(output(tmp_path / "same"), output(tmp_path / "calm"), rtol=0, atol=0)
    run_job(2, spec, copy_of_step(tmp_path / "calm", 2, tmp_path / "fewer"))
    back = run_job(3, spec, copy_of_step(tmp_path / "fewer", 4, tmp_path / "back"))
    assert back.validation_loss == pytest.approx(calm.validation_loss, rel=1e-5)
    torch.testing.assert_close(output(tmp_path / "back"), output(tmp_path / "calm"), rtol=0, atol=1e-4)


def test_the_specs_optimizer_settings_win_over_the_restored_ones(finished, tmp_path):
    spec = train_spec(steps=6, optimizer={"learningRate": 1e-20})
    assert run_job(1, spec, copy_of_step(finished[0], 4, tmp_path / "job")).step == 6
    torch.testing.assert_close(output(tmp_path / "job"), output(finished[0]), rtol=0, atol=1e-12)


def test_a_job_made_again_with_another_model_is_refused_but_may_take_the_checkpoint(finished, tmp_path):
    other = train_spec(model={"config": LLAMA | {"hidden_act": "relu"}}, steps=5)
    folder = copy_of_step(finished[0], 4, tmp_path / "job")
    error = run_job(1, other, folder)
    assert error.reason == "CheckpointMismatch" and "relu" in error.message
    assert committed_steps(folder) == [4] and not (folder / "model").exists()
    assert run_job(1, other, tmp_path / "heir", init_from="job/step-000000004").step == 5
    assert run_job(1, other, tmp_path / "heir", init_from="job/step-000000004").step == 5


def test_a_pretrained_model_is_the_same_on_a_volume_that_has_moved_and_no_other_is(tmp_path):
    def tune(volume, model, steps):
        data = {"files": [str(text)]}
        spec = train_spec(model={"pretrained": f"{tmp_path / volume}/{model}"}, data=data, steps=steps)
        return run_job(1, spec, tmp_path / volume / "job")

    text = written(tmp_path / "a.txt", PROSE)
    shutil.copytree(save_pretrained(tmp_path / "old/base", LLAMA), tmp_path / "old/instruct")
    tune("old", "base", 1)
    (tmp_path / "old").rename(tmp_path / "new")
    assert "/checkpoints/base" in tune("new", "instruct", 2).message
    assert tune("new", "./base/", 2).step == 2


def test_a_checkpoint_that_does_not_name_its_model_still_resumes(tmp_path):
    run_ranks(1, _job_of_an_earlier_release, tmp_path / "job")
    assert run_job(1, train_spec(steps=2), tmp_path / "job", forbid=["loop.randomize"]).step == 2


def _job_of_an_earlier_release(folder):
    def run(metadata, **state):
        return Run(metadata={key: value for key, value in metadata.items() if key != "origin"}, **state)

    with mock.patch("drawbar.Run", run):
        one_rank(train_spec(steps=1), folder)


def test_a_job_that_died_after_its_last_checkpoint_still_writes_the_model(finished, tmp_path):
    folder, progress = finished
    again = run_job(2, train_spec(sharding="Full"), copy_of_step(folder, 4, tmp_path / "job"))
    assert again.validation_loss == progress.validation_loss
    torch.testing.assert_close(output(tmp_path / "job"), output(folder), rtol=0, atol=0)


def test_weights_taken_from_another_job_are_not_initialized_again(finished):
    folder, spec = finished[0], train_spec(steps=1, optimizer={"learningRate": 1e-20}, seed=5)
    run_job(1, spec, folder.with_name("heir"), init_from="job/step-000000004", init_weights_only=True)
    torch.testing.assert_close(output(folder.with_name("heir")), output(folder), rtol=0, atol=1e-12)


def test_the_output_loads_in_transformers_with_the_byte_tokenizer(finished):
    tokenizer = transformers.AutoTokenizer.from_pretrained(finished[0] / "model")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        finished[0] / "model", output_loading_info=True
    )
    assert not any(report.values())
    assert tokenizer.encode("på 語 .") == list("på 語 .".encode())
    assert tokenizer.decode(list("på 語 .".encode())) == "på 語 ."
    assert model.generate(
        **tokenizer("a", return_tensors="pt"), min_new_tokens=3, max_new_tokens=3
    ).shape == (1, 4)


def test_an_earlier_output_is_set_aside_and_a_stale_attempt_cannot_replace_one(tmp_path):
    def prepared(attempt):
        staging, _ = claim(tmp_path, Owner("default/job", "uid", 0, attempt))
        staging.close(release=False)
        (draft := staging.begin(1)).mkdir()
        written(draft / "by", str(attempt))
        return staging, draft

    publish(*prepared(1), tmp_path / "model")
    stale = prepared(2)
    publish(*prepared(3), tmp_path / "model")
    with pytest.raises(FileNotFoundError):
        publish(*stale, tmp_path / "model")
    assert (tmp_path / "model/by").read_text() == "3"
    assert [path.read_text() for path in tmp_path.glob("set-aside/*/by")] == ["1"]


def put_out(folder, text):
    staging, _ = claim(folder, Owner())
    staging.close(release=True)
    (draft := staging.begin(1)).mkdir()
    written(draft / "model.safetensors", text)
    publish(staging, draft, folder / "model")


def test_the_same_model_again_takes_no_more_room_and_another_says_where_the_last_went(tmp_path, caplog):
    put_out(tmp_path, "a")
    put_out(tmp_path, "a")
    assert list(tmp_path.rglob("*.safetensors")) == [tmp_path / "model/model.safetensors"]
    put_out(tmp_path, "b")
    assert caplog.messages == [
        f"what was in {tmp_path}/model has moved to {tmp_path}/set-aside/model-replaced-3"
    ]


def test_the_same_weights_do_not_keep_a_stray_file_beside_them(tmp_path):
    put_out(tmp_path, "a")
    written(tmp_path / "model/adapter_config.json", "{}")
    put_out(tmp_path, "a")
    assert [path.name for path in (tmp_path / "model").iterdir()] == ["model.safetensors"]


def test_an_output_replaces_a_dangling_link_but_not_another_jobs_folder(tmp_path):
    (tmp_path / "model").symlink_to("nowhere")
    put_out(tmp_path, "a")
    (tmp_path / "model/epoch-000000001").mkdir()
    assert "another job's folder" in fatal("BadSpec", put_out, tmp_path, "b")
    assert (tmp_path / "model/model.safetensors").read_text() == "a"


def test_a_pretrained_model_is_tuned_on_chat_and_exported_with_a_lower_loss(tmp_path):
    start = save_pretrained(tmp_path / "start", LLAMA | {"tie_word_embeddings": True}, torch.bfloat16)
    talk = written(tmp_path / "a.jsonl", jsonl(chat(word, "the answer") for word in PROSE.split()[:50]))
    data = {"files": [str(talk)], "format": "Chat"}
    spec = train_spec(
        model={"pretrained": str(start)},
        data=data,
        sharding="Full",
        steps=6,
        sequenceLength=48,
        optimizer={"learningRate": 0.02},
    )
    with pytest.raises(AssertionError, match="ended with exit code"):
        run_job(2, spec, tmp_path / "job", die_at=3)
    run_job(2, spec, tmp_path / "job", forbid=["loop.load_pretrained"])

    def answer_loss(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        ids = tokenizer.apply_chat_template(chat("unseen", "the answer")["messages"], return_tensors="pt")[
            "input_ids"
        ]
        labels = ids.clone()
        labels[:, : -len(tokenizer.encode("the answer<|end|>\n"))] = labels[:, -1] = -100
        return transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=labels).loss.item()

    assert answer_loss(tmp_path / "job/model") < answer_loss(start) - 0.5


def test_a_loss_that_is_not_finite_stops_the_job_before_it_is_checkpointed(tmp_path):
    spec = train_spec(steps=50, optimizer={"learningRate": 1e30})
    error = run_job(2, spec, tmp_path / "job", every_steps=1)
    assert error.reason == "LossNotFinite"
    assert not (tmp_path / "job/model").exists()
    for path in tmp_path.glob("job/step-*/*.safetensors"):
        assert all(each.isfinite().all() for each in safetensors.torch.load(path.read_bytes()).values())


def _text_of(folder, number):
    return {"files": [str(written(folder / f"{number}.txt", f"{number} " * 99))]}


def _chat_weighing(folder, number):
    row = chat("P", "A", "Q", "B")
    row["messages"][1]["weight"] = number
    return {"files": [str(written(folder / f"{number}.jsonl", jsonl([row] * 20)))], "format": "Chat"}


def _job_on_own_data(folder, data):
    return one_rank(train_spec(data=data(folder, dist.get_rank()), sequenceLength=64), folder / "job")


@pytest.mark.parametrize("data", [_text_of, _chat_weighing])
def test_workers_that_see_different_data_are_stopped(tmp_path, data):
    assert [error.reason for error in run_ranks(2, _job_on_own_data, tmp_path, data)] == ["DataDiffers"] * 2


def _warnings_at_each_start(folder, data):
    counts = []
    for steps, number in enumerate([1, 1, 0], start=1):
        with mock.patch("drawbar.train.loop.log") as log:
            one_rank(train_spec(data=data(folder, number), steps=steps, sequenceLength=64), folder / "job")
        counts.append(sum("data is not what it was" in call.args[0] for call in log.warning.call_args_list))
    return counts


@pytest.mark.parametrize("data", [_text_of, _chat_weighing])
def test_a_resume_on_other_data_is_warned_of(tmp_path, data):
    assert run_ranks(1, _warnings_at_each_start, tmp_path, data) == [[0, 0, 1]]


def _log_of(spec, folder, options):
    with mock.patch("drawbar.train.loop.log") as log:
        one_rank(spec, folder, **options)
    return "\n".join(call.args[0] % call.args[1:] for call in log.method_calls)


def log_of(spec, folder, **options):
    return run_ranks(1, _log_of, spec, folder, options)[0]


def test_the_log_says_what_is_trained_on_and_names_edits_that_change_its_order(tmp_path):
    data = {"files": [str(written(tmp_path / name, "x" * 498)) for name in "ab"]}
    first = log_of(train_spec(data=data, steps=11), tmp_path / "job")
    assert (
        f"1,000 tokens from 2 files ({tmp_path}/a to {tmp_path}/b); 100 of 1,000 tokens are held out" in first
    )
    assert "0.80 epochs" in first
    later = log_of(train_spec(data=data, steps=12, globalBatch=2, seed=5), tmp_path / "job")
    assert later.count("another order") == 1 and "train.seed was 0 and is now 5" in later
    assert "0.84 epochs" in later


def _sequences_of(starts, root):
    seen, step = [], Learner.step

    def noting(learner, number, batch):
        seen[-1] += [row for part in batch.passes for row in part.inputs.tolist()]
        return step(learner, number, batch)

    with mock.patch.object(Learner, "step", noting):
        for name, steps, size, options in starts:
            seen.append([])
            one_rank(train_spec(steps=steps, globalBatch=size), root / name, **options)
    return seen


def test_edits_of_the_global_batch_repeat_no_data_and_skip_none(tmp_path):
    starts = [
        ("steady", 6, 4, {}),
        *[("edited", steps, size, {}) for steps, size in [(2, 2), (3, 7), (4, 7), (6, 3)]],
        ("heir", 5, 6, {"init_from": "edited/step-000000004"}),
        ("afresh", 1, 4, {"init_from": "edited/step-000000006", "init_weights_only": True}),
    ]
    ((steady, *edited, heir, afresh),) = run_ranks(1, _sequences_of, starts, tmp_path)
    assert [row for start in edited for row in start] == steady
    assert (heir, afresh) == (steady[18:], steady[:4])


def test_a_checkpoint_that_names_no_global_batch_goes_on_by_its_step():
    assert shift_at(10, {}, 8) == 0
    assert shift_at(10, {"order": {"globalBatch": 2}}, 8) == -60


def test_init_from_a_step_past_the_last_is_refused(finished):
    heir = finished[0].with_name("late")
    error = run_job(1, train_spec(steps=3), heir, init_from="job/step-000000004")
    assert (error.reason, "weightsOnly" in error.message) == ("BadInitFrom", True)
    assert not (heir / "model").exists()


def test_a_job_whose_steps_are_lowered_ends_and_says_which_model_it_gives(finished, tmp_path):
    log = log_of(train_spec(steps=2), copy_of_step(finished[0], 4, tmp_path / "job"))
    assert "its model is that of step 4" in log
    torch.testing.assert_close(output(tmp_path / "job"), output(finished[0]), rtol=0, atol=0)


def test_weights_of_another_model_that_happen_to_fit_are_warned_of(finished):
    spec = train_spec(model={"config": LLAMA | {"num_attention_heads": 4}}, steps=1)
    options = {"init_from": "job/step-000000004", "init_weights_only": True}
    assert "of another train.model" in log_of(spec, finished[0].with_name("heads"), **options)


def test_a_volume_is_the_same_however_its_path_is_spelled():
    spec = train_spec(model={"pretrained": "/a/b/../v/base"})
    now = origin(spec, "/a/b/../v")
    assert now == {"pretrained": "/checkpoints/base"}
    require_same_origin({"pretrained": "/a/v/base"}, now, "/a/b/../v")
    fatal("CheckpointMismatch", require_same_origin, {"pretrained": "/a/v/other"}, now, "/a/v")


def test_a_checkpoint_with_no_digest_of_the_mask_is_judged_by_its_tokens():
    now = {"corpus": 1, "corpus_mask": 2}
    assert [data_changed({"corpus": saved}, now) for saved in (1, 3)] == [False, True]


@pytest.mark.parametrize("name", ["step-000000004", "set-aside/model", "epoch-000000001"])
def test_the_output_cannot_take_a_name_of_drawbars(name):
    assert "train.output" in fatal("BadSpec", train, train_spec(output=name))


def _hub_with(source):
    def copy(name, revision, choose, into, kept):
        shutil.copytree(source, into, dirs_exist_ok=True)
        return "first-commit"

    return mock.patch("drawbar.train.hub.download", side_effect=copy)


@pytest.fixture
def hub_spec(tmp_path):
    save_pretrained(tmp_path / "hub", LLAMA)
    data = {"files": [str(written(tmp_path / "a", PROSE))]}
    return train_spec(model={"pretrained": "org/model", "revision": "v1"}, data=data)


def test_a_restart_needs_no_hub(hub_spec, tmp_path):
    with _hub_with(tmp_path / "hub") as download:
        first = gather_sources(hub_spec, tmp_path).description
        download.side_effect = AssertionError("the hub is asked again")
        assert gather_sources(hub_spec, tmp_path).description == first


def _job_from_the_hub(spec, folder):
    """Returns the revisions that it downloaded."""
    with (
        mock.patch("drawbar.train.loop.cache_root", return_value=folder.parent),  # as an agent would order
        _hub_with(folder.parent / "hub") as download,
    ):
        assert one_rank(spec, folder).step == spec.steps
    return [call.args[1] for call in download.call_args_list]


def test_a_model_comes_from_one_commit_and_a_second_job_needs_no_hub(hub_spec, tmp_path):
    assert run_ranks(1, _job_from_the_hub, hub_spec, tmp_path / "first") == [["v1", "first-commit"]]
    assert run_ranks(1, _job_from_the_hub, hub_spec, tmp_path / "second") == [[]]


def test_a_new_models_checkpoints_and_output_name_its_class(finished):
    described = saved_config(read_manifest(finished[0] / "step-000000002").metadata)
    assert described["architectures"] == ["LlamaForCausalLM"]
    assert transformers.AutoConfig.from_pretrained(finished[0] / "model").architectures == [
        "LlamaForCausalLM"
    ]


def _tuned_without_change(start):
    data = {"files": [str(written(start.with_name("a.txt"), PROSE))]}
    spec = train_spec(model={"pretrained": str(start)}, data=data, steps=1, optimizer={"learningRate": 1e-20})
    run_job(1, spec, start.with_name("job"))
    return start.with_name("job")


def test_the_output_has_the_names_and_shapes_of_the_published_model(tmp_path):
    start = save_pretrained(tmp_path / "start", MIXTRAL)
    published = safetensors.torch.load_file(start / "model.safetensors")
    torch.testing.assert_close(output(_tuned_without_change(start)), published, rtol=0, atol=1e-12)


def test_the_text_part_of_a_multimodal_model_loads_by_the_class_that_its_output_names(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 400, "num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 2}
    vision = sizes | {"projector_input_dim": 8, "projector_output_dim": 8, "vision_output_dim": 8}
    config = transformers.Llama4Config(text_config=text | {"intermediate_size_mlp": 24}, vision_config=vision)
    whole = transformers.Llama4ForConditionalGeneration(config)
    whole.save_pretrained(save_tokenizer(tmp_path / "start"))
    written(tmp_path / "start/preprocessor_config.json", "{}")
    out = _tuned_without_change(tmp_path / "start") / "model"
    assert not (out / "preprocessor_config.json").exists()
    (name,) = transformers.AutoConfig.from_pretrained(out).architectures
    loaded = getattr(transformers, name).from_pretrained(out)
    torch.testing.assert_close(loaded.state_dict(), whole.language_model.state_dict(), rtol=0, atol=1e-12)


def test_the_output_keeps_the_processor_and_the_sentencepiece_model(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 400, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=sizes)
    start = save_tokenizer(tmp_path / "start")
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(start)
    others = {"preprocessor_config.json": b'{"do_resize": true}', "tokenizer.model": b"\n\xff pieces"}
    for name, content in others.items():
        written(start / name, content)
    out = _tuned_without_change(start) / "model"
    assert {name: (out / name).read_bytes() for name in others} == others
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (out, start))
    assert ours.encode(PROSE) == theirs.encode(PROSE)
