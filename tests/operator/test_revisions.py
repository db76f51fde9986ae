"""Which edits apply live, which restart the ranks, and which need new pods."""

import weakref

from drawbar_operator.orders import checkpointing, program
from drawbar_operator.revisions import attempt_revision, pod_revision
from tests.api.bad_jobs import TRAIN
from tests.api.jobs import CLAIM, job, patched
from tests.tables import table

LIVE, RANKS, PODS = (False, False), (True, False), (True, True)
SPEC = {"workers": {"count": 4}, "checkpoint": CLAIM}


def restarts(spec, edit):
    before, after = job(**spec).spec, job(**patched(spec, edit)).spec
    return attempt_revision(before) != attempt_revision(after), pod_revision(before) != pod_revision(after)


@table(
    "edit, effect",
    {
        "checkpoint timing": ({"checkpoint": {"everySteps": 5, "every": "1m"}}, LIVE),
        "retention": ({"checkpoint": {"keepLast": 9, "keepEverySteps": 100}}, LIVE),
        "recovery": ({"recovery": {"gracePeriod": "1s", "preload": [], "failOnExitCodes": [3]}}, LIVE),
        "spares": ({"workers": {"spares": 2}}, LIVE),
        "the deadline and the TTL": ({"activeDeadlineSeconds": 9, "ttlSecondsAfterFinished": 0}, LIVE),
        "suspend, which is a stop of its own": ({"suspend": True}, LIVE),
        "a default spelt out": ({"launch": "PerRank", "env": [], "placement": {"gds": "Preferred"}}, LIVE),
        "the command": ({"command": ["other"]}, RANKS),
        "the number of workers": ({"workers": {"count": 8, "min": 2, "multipleOf": 2}}, RANKS),
        "the number of ranks": ({"workers": {"ranksPerWorker": 2}}, RANKS),
        "a rewind, also to step 0": ({"checkpoint": {"rewindTo": 0}}, RANKS),
        "the starting point": ({"checkpoint": {"initFrom": {"path": "base"}}}, RANKS),
        "the image": ({"image": "other"}, PODS),
        "a variable": ({"env": [{"name": "A", "value": "1"}]}, PODS),
        "GPUs": ({"workers": {"gpusPerWorker": 1}}, PODS),
        "resources": ({"workers": {"resources": {"limits": {"cpu": 1}}}}, PODS),
        "the pod template": ({"podTemplate": {"spec": {"hostIPC": True}}}, PODS),
        "placement": ({"placement": {"within": "rack"}}, PODS),
        "the priority": ({"priorityClassName": "high"}, PODS),
        "the launch": ({"launch": "PerPod"}, PODS),
    },
)
def test_an_edit_of(edit, effect):
    assert restarts(SPEC, edit) == effect


def test_a_new_learning_rate_restarts_the_ranks_with_it():
    edit = {"train": {"optimizer": {"learningRate": 0.5}}}

    assert restarts({"train": TRAIN}, edit) == RANKS
    assert '"learningRate": 0.5' in program(job(**patched({"train": TRAIN}, edit)).spec).train


def test_without_agents_every_restart_needs_new_pods():
    assert restarts(SPEC | {"launch": "PerPod"}, {"workers": {"count": 2}}) == PODS


def test_a_release_does_not_change_the_revisions_of_running_jobs():
    """Or `helm upgrade` would restart them all."""
    spec = job(**SPEC, image="mine").spec

    assert (attempt_revision(spec), pod_revision(spec), program(spec).revision) == (
        "f08d747d64",
        "90fe66e0f7",
        "d329d3c471",
    )


def test_the_order_of_keys_is_no_edit():
    first, second = (job(podTemplate={"spec": dict.fromkeys(keys, True)}).spec for keys in ("ab", "ba"))

    assert pod_revision(first) == pod_revision(second)


def test_remembering_a_revision_neither_keeps_its_spec_alive_nor_outlives_it():
    assert len({attempt_revision(job(image=str(number)).spec) for number in range(50)}) == 50

    spec = job().spec
    attempt_revision(spec)
    watched, spec = weakref.ref(spec), None
    assert watched() is None


def test_ranks_are_given_the_whole_of_spec_checkpoint():
    fields = {"subPath": "a/b", "everySteps": 5, "keepLast": 2, "keepEverySteps": 50, "rewindTo": 0}
    saving = job(checkpoint=CLAIM | fields | {"initFrom": {"path": "base", "weightsOnly": True}})

    told = checkpointing(saving, "/volume")

    assert (told.root, told.folder, told.job, told.job_uid) == (
        "/volume",
        "a/b",
        "default/job",
        saving.metadata.uid,
    )
    assert (told.every_steps, told.every_seconds, told.keep_last, told.keep_every_steps) == (5, None, 2, 50)
    assert (told.init_from, told.init_weights_only, told.rewind_to) == ("base", True, 0)
    assert checkpointing(job(), "/volume") is None
