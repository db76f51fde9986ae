import pytest

from drawbar_api.job import InvalidJob, parse_job
from drawbar_api.status import JobStatus
from tests.api.bad_jobs import BAD_JOBS, TRAIN, manifest
from tests.api.jobs import CLAIM, job, patched
from tests.tables import table


@table("raw, field", BAD_JOBS)
def test_the_refusal_names_the_field_for(raw, field):
    with pytest.raises(InvalidJob) as refusal:
        parse_job(raw)

    assert field in str(refusal.value)


@table(
    "raw, message",
    {
        "every wrong field at once": (
            manifest(workers={"cout": 2}, recovery={"hangTimeout": "10"}),
            "spec.workers.cout: unknown field; "
            "spec.recovery.hangTimeout: must be a duration such as 90s, 15m or 1h30m",
        ),
        "a rule, under the field that it guards": (
            manifest(workers={"min": 2}),
            "spec.workers: min cannot exceed count",
        ),
        "a list for a mapping": (manifest(workers=[2]), "spec.workers: must be a mapping"),
        "no job at all": ("text", "must be a mapping"),
    },
)
def test_the_whole_message_for(raw, message):
    with pytest.raises(InvalidJob) as refusal:
        parse_job(raw)

    assert str(refusal.value) == message


@table(
    "spec",
    {
        "a launcher under PerPod": {"launch": "PerPod", "command": ["torchrun", "train.py"]},
        "a script named after a launcher": {"command": ["python", "torchrun"]},
        "the most workers": {"workers": {"count": 4096, "min": 1, "multipleOf": 64}},
        "quantities as numbers": {"workers": {"resources": {"limits": {"cpu": 0.5, "memory": 2**30}}}},
        "dots inside a folder's name": {"checkpoint": CLAIM | {"subPath": "v1..2/.hidden"}},
        "no hang timeout and no retry": {"recovery": {"hangTimeout": "0s", "maxConsecutiveFailures": 0}},
        "a whole number as a rate": {"train": TRAIN | {"optimizer": {"learningRate": 1}}},
    },
)
def test_it_accepts_and_can_read_back(spec):
    accepted = job(**spec)

    assert parse_job(accepted.to_json()) == accepted


def test_a_bare_key_is_no_value_except_in_a_models_config():
    raw = manifest(train=TRAIN | {"model": {"config": {"model_type": "llama", "rope_scaling": None}}})
    raw["spec"] |= {"env": None, "workers": {"min": None}}

    spec = parse_job(raw).spec

    assert (spec.env, spec.workers.min) == ([], None)
    assert spec.train.to_json()["model"]["config"] == {"model_type": "llama", "rope_scaling": None}


@table(
    "workers, ranks",
    {
        "one on the CPU": ({}, 1),
        "one for each GPU": ({"gpusPerWorker": 8}, 8),
        "as many as asked": ({"gpusPerWorker": 8, "ranksPerWorker": 2}, 2),
    },
)
def test_a_workers_ranks_are(workers, ranks):
    derived = job(workers=workers).spec.workers

    assert derived.ranks == ranks
    assert derived.to_json().get("ranksPerWorker") == workers.get("ranksPerWorker"), "and it is never stored"


@table(
    "timing, seconds",
    {
        "15m with neither": ({}, 900),
        "none with everySteps alone": ({"everySteps": 5}, None),
        "the one given, with both": ({"everySteps": 5, "every": "90s"}, 90),
    },
)
def test_the_time_between_saves_is(timing, seconds):
    assert job(checkpoint=CLAIM | timing).spec.checkpoint.every_seconds == seconds


def test_one_folder_has_one_spelling():
    assert job().folder is None
    assert (
        job(checkpoint=CLAIM).folder
        == job(checkpoint=CLAIM | {"subPath": "default//job/"}).folder
        == "default/job"
    )


def test_what_a_newer_operator_or_kubernetes_added_is_ignored():
    newer = {"metadata": {"managedFields": []}, "status": {"attempt": 3, "new": 1, "control": {"newer": 1}}}

    assert parse_job(patched(manifest(), newer)).status == JobStatus(attempt=3)
