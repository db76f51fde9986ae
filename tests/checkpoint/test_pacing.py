"""The choice between a deep and a shallow queue: on simulated storage, and then with real files."""

import itertools
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from drawbar.checkpoint import Checkpointer, Damaged, disk, lanes, pacing, reader, routes, verify, writer
from drawbar.checkpoint.pacing import DEEP, SHALLOW, Pacer, Stretch, legs
from drawbar.checkpoint.routes import Route, Router
from tests.checkpoint.states import random_tensor

MIB, GIB = 1 << 20, 1 << 30


class Storage:
    """Has a rate for each pace, in GiB a second, and a clock that only its transfers move."""

    def __init__(self, deep, shallow):
        self.rates = {DEEP: deep, SHALLOW: shallow}
        self.pacer = Pacer(DEEP, SHALLOW)
        self.now = 0.0

    def move(self, gib, stalls=()):
        """Gives the seconds spent at each pace. The transfers numbered in `stalls` take 50 ms more."""
        spent, numbers = Counter(), itertools.count()
        for pace, transfers in legs([Stretch(0, 0, int(gib * GIB))], self.pacer, lambda: self.now):
            for transfer in transfers:
                seconds = transfer.size / GIB / self.rates[pace] + 0.05 * (next(numbers) in stalls)
                self.now += seconds
                spent[pace] += seconds
        return spent


@pytest.mark.parametrize("rate", [0.01, 1, 1.99])
def test_storage_that_is_slower_than_memory_never_gets_a_shallow_queue(rate):
    assert Storage(deep=rate, shallow=10).move(20).keys() == {DEEP}


@pytest.mark.parametrize(("deep", "shallow"), [(7, 10), (2.5, 3), (3, 20), (7, 4.5), (25, 6), (2.5, 0.3)])
def test_trials_take_at_most_7_percent_in_the_long_run(deep, shallow):
    storage = Storage(deep, shallow)
    storage.move(50)
    assert storage.move(200).total() <= 1.07 * 200 / max(deep, shallow)


def test_the_first_call_already_gains():
    spent = Storage(deep=7, shallow=10).move(1.5)
    assert spent.total() < 0.8 * 1.5 / 7


@pytest.mark.parametrize("stall", range(0, 120, 3))
def test_a_stall_does_not_make_a_slower_shallow_queue_look_good(stall):
    assert Storage(deep=25, shallow=6).move(8, [stall]).total() <= 1.05 * 8 / 25 + 0.05


def test_a_slow_start_does_not_hold_fast_storage_to_a_shallow_queue():
    storage = Storage(deep=3, shallow=6)
    storage.move(0.4)
    storage.rates[DEEP] = 25
    assert storage.move(8)[SHALLOW] < 0.3


def test_a_shallow_queue_that_has_lost_must_earn_its_patience_again():
    storage = Storage(deep=7, shallow=10)
    storage.move(50)
    storage.rates[SHALLOW] = 4
    storage.move(1)
    storage.rates[SHALLOW] = 10
    assert storage.move(2).keys() == {DEEP, SHALLOW}
    assert storage.pacer.pace == SHALLOW
    assert DEEP in storage.move(1)


def test_a_pace_that_has_become_the_slower_is_left_within_three_windows():
    storage = Storage(deep=7, shallow=10)
    storage.move(1)
    storage.rates[SHALLOW] = 4
    assert storage.move(1)[SHALLOW] * 4 * GIB <= SHALLOW.trial + 2 * SHALLOW.window


def test_a_pace_that_has_become_the_faster_is_found():
    storage = Storage(deep=7, shallow=4)
    storage.move(1)
    storage.rates[SHALLOW] = 10
    spent = storage.move(20)
    assert spent[SHALLOW] > 0.75 * spent.total()


def test_a_shallow_queue_is_left_when_the_storage_slows_down():
    storage = Storage(deep=2.1, shallow=10)
    storage.move(1)
    storage.rates = {DEEP: 1, SHALLOW: 0.1}
    storage.move(1)
    assert storage.move(50).keys() == {DEEP}


@pytest.mark.parametrize(("stalls", "paces"), [([50], {SHALLOW}), ([50, 58], {SHALLOW, DEEP})])
def test_one_slow_window_changes_nothing(stalls, paces):
    storage = Storage(deep=7, shallow=10)
    storage.move(4.5)
    assert storage.move(0.5, stalls).keys() == paces


def test_the_time_between_two_calls_is_no_part_of_a_rate():
    storage = Storage(deep=7, shallow=10)
    storage.move(0.5)
    for _ in range(5):
        storage.now += 600
        assert storage.move(50 / 1024).keys() == {SHALLOW}


@pytest.mark.parametrize("seed", range(10))
def test_the_transfers_tile_the_stretches_in_order_whatever_the_rates(seed):
    chance = random.Random(seed)
    stretches = [Stretch(n // 3, n * GIB, chance.randrange(1, 300 * MIB)) for n in range(30)]
    times = itertools.accumulate(chance.uniform(0, 0.03) for _ in itertools.count())
    joined, paces = [], set()
    for pace, transfers in legs(stretches, Pacer(DEEP, SHALLOW), times.__next__):
        paces.add(pace)
        for transfer in transfers:
            assert 0 < transfer.size <= pace.chunk
            assert transfer.offset % MIB == 0
            if transfer.offset % GIB:
                last = joined.pop()
                assert transfer[:2] == (last.rank, last.offset + last.size)
                transfer = last._replace(size=last.size + transfer.size)
            joined.append(transfer)
    assert joined == stretches
    assert paces == {DEEP, SHALLOW}


def test_rates_are_kept_apart_for_each_direction_route_and_volume(tmp_path):
    router = Router()

    def pacers():
        cases = itertools.product(["direct", "buffered"], [tmp_path, Path("/dev")], [True, False])
        return [router.pacer(Route(io, None), folder, GIB, writing=writing) for io, folder, writing in cases]

    assert len(set(pacers())) == 8
    assert pacers() == pacers()


@pytest.mark.parametrize(("io", "size"), [("gds", 100 * GIB), ("kvikio", 100 * GIB), ("direct", GIB - 1)])
def test_kvikio_and_small_shards_keep_their_pace(tmp_path, io, size):
    route = Route(io, None)
    pacer = Router().pacer(route, tmp_path, size, writing=True)
    for _ in range(2):
        pacer.record(GIB, 0.1)
    assert (pacer.pace.chunk, pacer.pace.buffers) == (route.chunk, route.buffers)


@pytest.fixture
def transfers(monkeypatch):
    """Has the pace change as often as it can. Gives the sizes that were written and that were read."""
    monkeypatch.setattr(routes, "SMALLEST", 0)
    for name in ("FAST", "PATIENCE", "FIRST_PATIENCE"):
        monkeypatch.setattr(pacing, name, 0)
    sizes = {"write": [], "read": []}

    def noting(name, real):
        def transfer(file, memory, size, offset):
            sizes[name].append(size)
            real(file, memory, size, offset)

        return transfer

    for name in sizes:
        monkeypatch.setattr(disk.File, name, noting(name, getattr(disk.File, name)))
    return sizes


@pytest.fixture
def small_chunks(monkeypatch, transfers):
    monkeypatch.setattr(routes, "DEEP", DEEP._replace(chunk=2 * MIB))
    monkeypatch.setattr(routes, "SHALLOW", SHALLOW._replace(chunk=MIB))


def test_a_state_comes_back_exactly_across_changes_of_pace(tmp_path, transfers, device):
    state = {
        "plain": random_tensor((378 * MIB + 3,), torch.uint8).to(device),
        "strided": random_tensor((3001, 5003), torch.int32, seed=1).to(device).t(),
        "last": random_tensor((20 * MIB + 1,), torch.int16, seed=2).to(device),
    }
    loaded = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    with Checkpointer(gds="Ignored") as checkpointer:
        checkpointer.save(state, tmp_path / "c")
        checkpointer.load(loaded, tmp_path / "c")
    assert all(torch.equal(loaded[key], state[key]) for key in state)
    for sizes in transfers.values():
        assert sizes.count(SHALLOW.chunk) == 11
        assert sizes.count(DEEP.chunk) > 23


def test_each_direction_begins_deep_and_each_pace_has_its_own_buffers_and_threads(
    tmp_path, monkeypatch, small_chunks
):
    monkeypatch.setattr(routes, "usable_cores", lambda: 16)
    shapes = []

    def noting(tasks, slots, first, second):
        shapes.append((slots, first.threads, second.threads))
        lanes.in_stages(tasks, slots, first, second)

    for module in (reader, writer):
        monkeypatch.setattr(module, "in_stages", noting)
    state = {"x": torch.ones(50 * MIB, dtype=torch.uint8)}
    with Checkpointer() as checkpointer:
        checkpointer.save(state, tmp_path / "c")
        checkpointer.load(state, tmp_path / "c")
    assert shapes == [(7, 4, 4), (3, 1, 2), (7, 4, 4), (3, 2, 1)]


def test_a_save_in_the_background_keeps_the_deep_queue(tmp_path, transfers, small_chunks):
    with Checkpointer() as checkpointer:
        checkpointer.start_save({"x": torch.ones(60 * MIB, dtype=torch.uint8)}, tmp_path / "c").result()
    assert transfers["write"].count(2 * MIB) == 30


def test_a_flipped_bit_in_a_shallow_transfer_reaches_no_tensor(tmp_path, transfers, small_chunks):
    with Checkpointer() as checkpointer:
        checkpointer.save({"x": torch.zeros(60 * MIB, dtype=torch.uint8)}, tmp_path / "c")
        verify(tmp_path / "c")
        with (tmp_path / "c/rank-00000.safetensors").open("r+b") as shard:
            shard.seek(51 * MIB + 17)
            shard.write(b"\x01")
        loaded = {"x": torch.zeros(60 * MIB, dtype=torch.uint8)}
        with pytest.raises(Damaged):
            checkpointer.load(loaded, tmp_path / "c")
    assert transfers["read"][-1] == MIB
    assert not loaded["x"].any()
