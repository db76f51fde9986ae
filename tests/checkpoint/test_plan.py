"""Plans for any mix of shardings, checked tensor by tensor, though the planner treats many as one."""

import random

import numpy as np
import pytest

from drawbar.checkpoint import UnsupportedState
from drawbar.checkpoint.boxes import Box
from drawbar.checkpoint.holdings import Holding
from tests.checkpoint.plans import by_rows, planned, replica

SHAPES = [(), (0,), (0, 3), (1,), (5,), (7, 3), (24, 4), (768, 512)]


def random_job(seed):
    """What each rank holds, and the plain tensors in which it differs from their first holder."""
    draw = random.Random(seed)
    ranks = draw.randint(1, 8)
    held, differing = [[] for _ in range(ranks)], [[] for _ in range(ranks)]
    # Few of each, so that tensors are often alike in all but one respect.
    groups = [range(ranks), sorted(draw.sample(range(ranks), draw.randint(1, ranks)))]
    shapes = draw.sample(SHAPES, 3)
    for name in map(str, range(40)):
        shape, dtype, holders = draw.choice(shapes), draw.choice(["float32", "int8"]), draw.choice(groups)
        shards = draw.choice([1, min(2, len(holders)), len(holders)]) if shape else 1
        boxes = Box.whole(shape).split_rows(shards) if shards > 1 else [Box.whole(shape)]
        is_buffer = shards == 1 and draw.random() < 0.3
        for index, rank in enumerate(holders):
            held[rank].append(Holding(name, dtype, shape, boxes[index % shards], is_buffer))
            if shards == 1 and index and draw.random() < 0.1:
                differing[rank].append(name)
    draw.shuffle(draw.choice(held))
    return held, differing


@pytest.mark.parametrize("seed", range(60))
def test_every_element_is_written_once_by_a_rank_that_may_speak_for_it(seed):
    held, differing = random_job(seed)
    tensors, pieces = planned(held, differing)
    holders = {}
    for rank, holdings in enumerate(held):
        for holding in holdings:
            holders.setdefault(holding.name, {})[rank] = holding
    assert tensors.keys() == holders.keys()
    for name, record in tensors.items():
        written = np.zeros(record.shape, np.int8)
        for rank, box in record.pieces:
            holding = holders[name][rank]
            assert (record.dtype, record.shape) == (holding.dtype, holding.shape)
            assert box in (holding.box, holding.box.overlap(box))
            assert name not in differing[rank]
            assert rank == min(holders[name]) or not holding.first_holder_writes
            written[box.slices()] += 1
        assert (written == 1).all()
    recorded = [(rank, name, box) for name, record in tensors.items() for rank, box in record.pieces]
    assert sorted((rank, *piece) for rank, own in enumerate(pieces) for piece in own) == sorted(recorded)


def test_replicas_go_to_the_rank_that_has_less_of_its_own_to_write():
    shared = [replica(f"shared{n}", 1 << 17) for n in range(12)]
    own = [replica(f"own{n}", 1 << 17) for n in range(8)]
    assert [len(pieces) for pieces in planned([own + shared, shared]).pieces] == [10, 10]


def test_a_missing_part_is_found_though_other_tensors_of_that_shape_are_whole():
    held = [[by_rows(name, (4, 4), rank, 2) for name in "abc"] for rank in range(2)]
    del held[1][1]
    with pytest.raises(UnsupportedState, match="parts of b do not make it whole"):
        planned(held)
