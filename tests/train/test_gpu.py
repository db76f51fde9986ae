"""The built-in trainer on a GPU. Where there are several ranks, they share it and talk through NCCL."""

import pytest
import torch

from drawbar.folder import committed_steps
from drawbar_api import names
from tests.train.jobs import DROPPING, copy_of_step, output, run_job
from tests.train.support import LLAMA, MIXTRAL, PROSE, save_pretrained, train_spec, written

pytestmark = pytest.mark.gpu


def on_the_gpu(world_size, spec, folder, worker_size=1, **options):
    environment = {names.GPUS_ENV: str(worker_size), "LOCAL_WORLD_SIZE": str(worker_size)}
    return run_job(world_size, spec, folder, nccl=True, environment=environment, **options)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_job_trains_and_resumes(tmp_path, compiled):
    spec = train_spec(steps=40, compile=compiled, optimizer={"learningRate": 0.01})
    calm = on_the_gpu(1, spec, tmp_path / "calm", every_steps=20)
    resumed = on_the_gpu(1, spec, copy_of_step(tmp_path / "calm", 20, tmp_path / "resumed"))
    assert calm.validation_loss < 4
    assert resumed.validation_loss == pytest.approx(calm.validation_loss, rel=0.01)


@pytest.mark.parametrize(
    ("sharding", "world_size", "worker_size"), [("Replicate", 3, 1), ("Full", 3, 1), ("Hybrid", 4, 2)]
)
def test_each_sharding_resumes_bit_for_bit_in_bf16(tmp_path, sharding, world_size, worker_size):
    spec = train_spec(model=DROPPING, sharding=sharding, precision="bf16-mixed", globalBatch=7, microBatch=1)
    calm = on_the_gpu(world_size, spec, tmp_path / "calm", worker_size)
    folder = copy_of_step(tmp_path / "calm", 2, tmp_path / "resumed")
    resumed = on_the_gpu(world_size, spec, folder, worker_size, forbid=["loop.randomize"])
    torch.testing.assert_close(output(folder), output(tmp_path / "calm"), rtol=0, atol=0)
    assert (resumed.step, resumed.loss, resumed.validation_loss) == (4, calm.loss, calm.validation_loss)


@pytest.mark.parametrize("config", [LLAMA, MIXTRAL | {"num_local_experts": 3}], ids=["dense", "experts"])
def test_a_job_moves_from_the_cpu_to_two_gpu_ranks_and_back(tmp_path, config):
    spec = train_spec(
        model={"config": config}, steps=6, sharding="Full", precision="fp32", optimizer={"learningRate": 0.01}
    )
    cpu = run_job(1, spec, tmp_path / "cpu")
    gpu = on_the_gpu(2, spec, copy_of_step(tmp_path / "cpu", 2, tmp_path / "gpu"))
    back = run_job(1, spec, copy_of_step(tmp_path / "gpu", 4, tmp_path / "back"))
    assert [gpu.validation_loss, back.validation_loss] == pytest.approx([cpu.validation_loss] * 2, rel=1e-4)


def test_a_pretrained_model_is_tuned_sharded_and_compiled_with_activation_checkpointing(tmp_path):
    def spec(rate, **more):
        return train_spec(model=model, data=data, steps=10, optimizer={"learningRate": rate}, **more)

    model = {"pretrained": str(save_pretrained(tmp_path / "model", LLAMA, torch.bfloat16))}
    data = {"files": [str(written(tmp_path / "a.txt", PROSE))]}
    before = on_the_gpu(1, spec(1e-20), tmp_path / "before", every_steps=10)
    tuning = spec(0.01, sharding="Full", compile=True, activationCheckpointing=True)
    after = on_the_gpu(2, tuning, tmp_path / "after", every_steps=10)
    assert committed_steps(tmp_path / "after") == [10]
    assert after.validation_loss < before.validation_loss - 0.1
