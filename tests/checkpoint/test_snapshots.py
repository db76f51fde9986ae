"""Where a background save keeps its copy of a state that is on a GPU, without GDS."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from drawbar.checkpoint import Checkpointer, cuda, load, routes, writer
from drawbar.checkpoint.buffers import DeviceBuffer
from drawbar.checkpoint.lanes import in_stages
from tests.checkpoint.pretended_gpu import pretend_the_cpu_is_a_gpu
from tests.checkpoint.states import frozen, random_tensor
from tests.ranks import run_ranks

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def memory(monkeypatch, device):
    if device == "cpu":
        pretend_the_cpu_is_a_gpu(monkeypatch.setattr)
    memory = SimpleNamespace(spare=60 * GIB, held=20 * GIB)
    monkeypatch.setattr(cuda, "spare_memory", lambda _: memory.spare)
    monkeypatch.setattr(cuda, "held_memory", lambda _: memory.held)
    return memory


def untrained(device):
    """Of 40 MiB, which is several chunks."""
    model = nn.Linear(4096, 2560, device=device)
    odd = {"strided": random_tensor((301, 77)).to(device).T, "on the host": random_tensor((5,))}
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1), **odd}


def step(state):
    state["model"](torch.ones_like(state["model"].weight[0])).sum().backward()
    state["optimizer"].step()
    return state


@pytest.fixture
def place_of_copy(tmp_path):
    """Saves while the training goes on, and checks that the checkpoint has the state from before."""
    numbers = itertools.count()

    def place_of_copy(state):
        folder = tmp_path / str(next(numbers))
        expected = frozen({**state, "model": dict(state["model"].state_dict()), "optimizer": None})
        future = checkpointer.start_save(state, folder)
        step(state)
        assert future.result().io in ("direct", "buffered")
        load(saved := {}, folder, gds="Ignored")
        assert frozen(saved | {"optimizer": None}) == expected
        return "gpu" if isinstance(checkpointer._router.snapshots.kept, DeviceBuffer) else "host"

    with Checkpointer(gds="Ignored") as checkpointer:
        yield place_of_copy


@pytest.mark.parametrize(
    ("spare", "held", "place"),
    [
        (20 * GIB + 90 * MIB, 20 * GIB, "gpu"),
        (20 * GIB + 70 * MIB, 20 * GIB, "host"),
        (2 * GIB + 50 * MIB, 0, "gpu"),
        (2 * GIB + 30 * MIB, 0, "host"),
    ],
)
def test_the_copy_stays_on_a_gpu_that_is_then_half_free(memory, place_of_copy, device, spare, held, place):
    memory.spare, memory.held = spare, held
    assert place_of_copy(step(untrained(device))) == place


def test_one_lane_takes_the_copy_off_the_gpu(monkeypatch, memory, place_of_copy, device):
    lanes = []

    def counting(tasks, slots, preparing, storing):
        lanes.append(preparing.threads)
        in_stages(tasks, slots, preparing, storing)

    monkeypatch.setattr(writer, "in_stages", counting)
    monkeypatch.setattr(routes, "usable_cores", lambda: 16)
    state, places = step(untrained(device)), []
    for memory.spare in (60 * GIB, 0):
        places.append(place_of_copy(state))
    assert dict(zip(places, lanes, strict=True)) == {"gpu": 1, "host": 4}


def test_before_the_first_step_free_memory_is_not_taken(memory, place_of_copy, device):
    assert place_of_copy(untrained(device)) == "host"


def test_the_copy_goes_to_the_host_for_good_when_the_training_grows(memory, place_of_copy, device):
    state, places = step(untrained(device)), []
    for memory.spare, memory.held in [
        (60 * GIB, 20 * GIB),
        (40 * GIB,) * 2,
        (39 * GIB, 41 * GIB),
        (GIB << 6, 0),
    ]:
        places.append(place_of_copy(state))
    assert places == ["gpu", "gpu", "host", "host"]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_state_that_was_moved_to_the_host_is_not_brought_back(memory, place_of_copy, device):
    assert place_of_copy(step(untrained(device)) | {"offloaded": torch.ones(8 * MIB)}) == "host"


def spare_under_a_limit_of_1_gib():
    gpu = torch.device("cuda", 0)
    torch.cuda.set_per_process_memory_fraction(GIB / torch.cuda.mem_get_info(gpu)[1])
    tensor = torch.empty(256 * MIB, dtype=torch.uint8, device=gpu)
    return cuda.spare_memory(tensor.device)


@pytest.mark.gpu
def test_memory_beyond_the_limit_of_the_process_is_not_spare():
    assert run_ranks(1, spare_under_a_limit_of_1_gib) == [pytest.approx(768 * MIB, abs=MIB)]
