import itertools
from pathlib import Path

import pytest

from drawbar.agent.command import expand_command
from drawbar.probe.machine import Gpu, Link, Machine
from drawbar_api.job import parse_job
from drawbar_api.spec import EnvVar
from drawbar_cli.errors import AnswerIsNo
from drawbar_cli.local import gpus
from drawbar_cli.local.manifest import ignored_fields, localize, resolve_env
from drawbar_cli.shells import shell_remarks
from tests.local.harness import manifest


def local_spec(volume, **spec):
    return localize(parse_job(manifest(**spec)), volume, "uid", 0).spec


@pytest.mark.parametrize(
    ("word", "moved"),
    [
        ("/checkpoints", "/v"),
        ("--in=/checkpoints/a,/checkpoints/checkpoints", "--in=/v/a,/v/checkpoints"),
        ("cat '/checkpoints/a' >/checkpoints/b", "cat '/v/a' >/v/b"),
        ("/checkpoints-old /checkpoints.tar s3://checkpoints", None),
        ('./checkpoints ~/checkpoints "$HOME"/checkpoints /a/checkpoints', None),
    ],
)
def test_only_paths_on_the_volume_are_moved(word, moved):
    assert local_spec("/v", command=["a", word]).command == ["a", moved or word]


def test_an_odd_folder_name_stays_text_in_patterns_commands_and_variables():
    odd = r"/my [1] $(HOME) $$ \1"
    spec = local_spec(odd, command=["a", "/checkpoints/x"], env=[{"name": "A", "value": "/checkpoints"}])
    assert expand_command(spec.command, {"HOME": "no"})[1] == f"{odd}/x"
    assert resolve_env(spec.env, {"HOME": "no"}, {})["A"] == odd
    data = {"files": ["/checkpoints/*.txt"], "tokenizer": "/checkpoints/t"}
    train = local_spec(
        "/a[1]", train={"model": {"pretrained": "/checkpoints/m"}, "data": data, "steps": 1}
    ).train
    assert train.data.files == ["/a[[]1]/*.txt"]
    assert (train.data.tokenizer, train.model.pretrained) == ("/a[1]/t", "/a[1]/m")


def test_a_manifest_fetched_from_a_cluster_starts_afresh_with_the_same_spec():
    train = {"model": {"config": {"pad_token_id": None}}, "data": {"sample": True}, "steps": 1}
    job = parse_job(manifest(train=train) | {"status": {"phase": "Succeeded", "attempt": 7}})
    local = localize(job, "/v", "uid", 0)
    assert (local.spec, local.status.phase, local.status.attempt) == (job.spec, None, 0)


def test_variables_refer_to_earlier_ones_and_an_optional_secret_may_be_missing():
    env = [
        EnvVar(name="A", value="$(B) $(KNOWN) $$(KNOWN) $(HOME)"),
        EnvVar(name="B"),
        EnvVar(name="C", value_from={"secretKeyRef": {"optional": True}}),
    ]
    assert resolve_env(env, {"KNOWN": "k"}, {"HOME": "/"}) == {
        "KNOWN": "k",
        "A": "$(B) k $(KNOWN) $(HOME)",
        "B": "",
    }


def test_only_fields_that_are_set_are_named_as_ignored():
    job = parse_job(manifest(command=["a"], podTemplate={}, workers={"spares": 1, "resources": {}}))
    assert ignored_fields(job.spec) == ["podTemplate", "workers.spares"]


# Made up, for want of real cards:  0 ═ 2   1 ═ 3   4 (a smaller model)
BRIDGED = Machine(
    {
        n: Gpu("RTX 3090" if n < 4 else "RTX 3060", "", (24 if n < 4 else 12) << 30, 0, 0, 0, 0)
        for n in range(5)
    },
    {
        pair: Link("nvlink" if pair in ((0, 2), (1, 3)) else "none")
        for pair in itertools.combinations(range(5), 2)
    },
)


def share(workers, placement=None, visible=None):
    spec = parse_job(manifest(command=["a"], workers=workers, placement=placement)).spec
    allotment = gpus.share(spec, BRIDGED, visible)
    return allotment.devices, allotment.nvlink


def test_workers_get_gpus_of_their_own_and_linked_ones_first():
    pairs = {"count": 2, "gpusPerWorker": 2}
    assert share(pairs) == ([(0, 2), (1, 3)], "All")
    assert share(pairs, {"nvlink": "Ignored"}) == ([(0, 1), (2, 3)], "None")
    assert share(pairs, visible="4, 3,2,1") == ([(3, 1), (4, 2)], "Some")
    assert share({"gpusPerWorker": 1}, visible="GPU-8932f937") == ([("GPU-8932f937",)], "None")
    for product in ("RTX-3060", "RTX 3060"):
        assert share({"gpusPerWorker": 1}, {"gpuProducts": [product]}) == ([(4,)], "None")


def test_an_elastic_job_takes_the_largest_size_that_fits():
    assert len(share({"count": 8, "min": 1, "multipleOf": 2, "gpusPerWorker": 1})[0]) == 4


@pytest.mark.parametrize(
    ("workers", "placement", "visible", "message"),
    [
        ({"gpusPerWorker": 3}, {"nvlink": "Required"}, None, "nvlink is Required"),
        ({"gpusPerWorker": 5}, {"minGpuMemory": "16Gi"}, None, "1 do not meet"),
        ({"gpusPerWorker": 2}, None, "0,9,1", "CUDA_VISIBLE_DEVICES hides 4"),
        ({"gpusPerWorker": 1}, None, "", "this machine has 0"),
    ],
)
def test_too_few_gpus_are_refused_with_the_reason(workers, placement, visible, message):
    with pytest.raises(AnswerIsNo, match=message):
        share(workers, placement, visible)


@pytest.mark.parametrize("need", ["nvlink", "gds"])
def test_simulated_gpus_do_not_relax_what_is_required(need):
    job = parse_job(manifest(command=["a"], workers={"gpusPerWorker": 2}, placement={need: "Required"}))
    with pytest.raises(AnswerIsNo, match=f"{need} is Required"):
        gpus.allot(job.spec, simulate=True)


@pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="this machine has a GPU")
def test_required_gds_is_refused_with_the_cause_where_it_cannot_work(tmp_path):
    with pytest.raises(AnswerIsNo, match=r"gds is Required, and GDS does not work in \S+: \w+"):
        gpus.require_gds(tmp_path)


@pytest.mark.parametrize(
    ("launch", "ranks", "line", "expected"),
    [
        ("PerRank", 2, "cd a && torchrun --standalone b.py", "starts its own torchrun"),
        ("PerRank", 1, "torchrun --standalone b.py", None),
        ("PerRank", 2, "python torchrun.py", None),
        ("PerPod", 2, "cd a && torchrun b.py", "put exec before"),
        ("PerPod", 2, "cd a && exec torchrun b.py", None),
    ],
)
def test_what_a_shell_would_spoil_is_remarked_on(launch, ranks, line, expected):
    job = parse_job(manifest(command=["sh", "-c", line], launch=launch, workers={"ranksPerWorker": ranks}))
    assert [expected in remark for remark in shell_remarks(job.spec)] == ([True] if expected else [])


def test_the_trainers_paths_may_start_in_the_home_folder():
    data = {"files": ["~/a/*.txt", "b/~/c"], "tokenizer": "~/words"}
    job = parse_job(manifest(train={"model": {"pretrained": "~/model"}, "data": data, "steps": 1}))
    train = localize(job, "/v", "uid", 0, "/home/[me]").spec.train
    assert train.data.files == ["/home/[[]me]/a/*.txt", "b/~/c"]
    assert (train.data.tokenizer, train.model.pretrained) == ("/home/[me]/words", "/home/[me]/model")
