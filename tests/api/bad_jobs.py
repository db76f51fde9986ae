"""One table for both judges: the models here, and the API server in the end-to-end tests."""

TRAIN = {"model": {"config": {"model_type": "llama"}}, "data": {"sample": True}, "steps": 10}


def manifest(name="job", **spec):
    spec = ({} if "train" in spec else {"command": ["python", "train.py"]}) | spec
    return {
        "apiVersion": "drawbar.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": {key: value for key, value in spec.items() if value is not None},
    }


def train(**fields):
    return manifest(train=TRAIN | fields)


def checkpoint(**fields):
    return manifest(checkpoint={"claimName": "checkpoints"} | fields)


# The job, and the field that the refusal must name.
BAD_JOBS = {
    "nothing to run": (manifest(command=None), "command"),
    "both a command and the trainer": (manifest(command=["x"], train=TRAIN), "train"),
    "an empty command": (manifest(command=[]), "command"),
    "a command in one string": (manifest(command="python train.py"), "command"),
    "a launcher as the command": (manifest(command=["/usr/bin/torchrun", "train.py"]), "launch: PerPod"),
    "a launcher as a module": (manifest(command=["python", "-m", "torch.distributed.run"]), "launch: PerPod"),
    "an unknown launch": (manifest(launch="PerNode"), "launch"),
    "the trainer without agents": (manifest(train=TRAIN, launch="PerPod"), "launch"),
    "spares without agents": (manifest(launch="PerPod", workers={"spares": 1}), "spares"),
    "a name too long for a label": (manifest("n" * 64), "metadata.name"),
    "a name in capitals": (manifest("Llama"), "metadata.name"),
    "a misspelt field": (manifest(workers={"cout": 2}), "cout"),
    "a field in snake case": (manifest(workers={"gpus_per_worker": 2}), "gpus_per_worker"),
    "no workers": (manifest(workers={"count": 0}), "workers.count"),
    "more workers than the limit": (manifest(workers={"count": 4097}), "workers.count"),
    "a count in quotes": (manifest(workers={"count": "2"}), "workers.count"),
    "negative GPUs": (manifest(workers={"gpusPerWorker": -1}), "gpusPerWorker"),
    "a minimum above the count": (manifest(workers={"count": 2, "min": 3}), "min"),
    "a count off its multiple": (manifest(workers={"count": 6, "multipleOf": 4}), "multipleOf"),
    "GPUs among the resources": (
        manifest(workers={"resources": {"limits": {"nvidia.com/gpu": 1}}}),
        "resources.limits",
    ),
    "memory in GB": (manifest(workers={"resources": {"limits": {"memory": "8GB"}}}), "memory"),
    "a negative CPU": (manifest(workers={"resources": {"requests": {"cpu": -1}}}), "cpu"),
    "a number as a variable's value": (manifest(env=[{"name": "SEED", "value": 1}]), "env[0].value"),
    "a need in lower case": (manifest(placement={"nvlink": "required"}), "nvlink"),
    "NVLink with no GPUs": (manifest(placement={"nvlink": "Required"}), "gpusPerWorker"),
    "an unknown level": (manifest(placement={"within": "row"}), "within"),
    "a GPU memory in words": (manifest(placement={"minGpuMemory": "a lot"}), "minGpuMemory"),
    "groups that do not divide the job": (
        manifest(workers={"count": 6}, placement={"groups": {"size": 4, "within": "rack"}}),
        "groups.size",
    ),
    "a checkpoint with no claim": (manifest(checkpoint={"everySteps": 5}), "claimName"),
    "a folder above the volume": (checkpoint(subPath="a/../../b"), "subPath"),
    "an absolute folder": (checkpoint(subPath="/etc"), "subPath"),
    "a start from outside the volume": (checkpoint(initFrom={"path": "../x"}), "path"),
    "keeping no checkpoint": (checkpoint(keepLast=0), "keepLast"),
    "an interval with no unit": (checkpoint(every="15"), "every"),
    "an interval of nothing": (checkpoint(every="0s"), "every"),
    "a timeout in words": (manifest(recovery={"hangTimeout": "ten minutes"}), "hangTimeout"),
    "failing on success": (manifest(recovery={"failOnExitCodes": [0]}), "failOnExitCodes"),
    "two models": (train(model={"pretrained": "gpt2", "config": {"model_type": "gpt2"}}), "pretrained"),
    "no data": (train(data={}), "files"),
    "no steps": (train(steps=0), "steps"),
    "a learning rate of zero": (train(optimizer={"learningRate": 0}), "learningRate"),
    "a decay upwards": (train(optimizer={"learningRate": 0.1, "minLearningRate": 1}), "minLearningRate"),
    "one beta": (train(optimizer={"betas": [0.9]}), "betas"),
    "all data held out": (train(data={"sample": True, "validationFraction": 1}), "validationFraction"),
    "an output outside the folder": (train(output="../model"), "output"),
}

# The spec before, the edit as a merge patch, and the field that the refusal must name.
_SAVING = {"checkpoint": {"claimName": "checkpoints"}}
BAD_EDITS = {
    "another claim": (_SAVING, {"checkpoint": {"claimName": "other"}}, "claimName"),
    "a folder where the default was": (_SAVING, {"checkpoint": {"subPath": "x"}}, "subPath"),
    "removing the checkpoint to add another": (_SAVING, {"checkpoint": None}, "claimName"),
    "another model": ({"train": TRAIN}, {"train": {"model": {"config": {"hidden_size": 8}}}}, "train.model"),
    "removing the trainer": ({"train": TRAIN}, {"train": None, "command": ["x"]}, "train.model"),
}
