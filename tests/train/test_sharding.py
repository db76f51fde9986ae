import math

import pytest

from drawbar.train.sharding import choose_sharding, padding, shard_dimension
from tests.train.support import fatal

GIB, BILLION = 2**30, 10**9


@pytest.mark.parametrize(
    ("asked", "billions", "gib", "world_size", "worker_size", "expected"),
    [
        ("Auto", 1, 80, 16, 8, "Replicate"),
        ("Auto", 8, 80, 16, 8, "Hybrid"),
        ("Auto", 8, 80, 8, 8, "Full"),
        ("Auto", 8, 80, 4, 1, "Full"),
        ("Auto", 70, 80, 16, 8, "Full"),
        ("Auto", 1, 24, 1, 1, "Replicate"),
        ("Auto", 1, 24, 2, 2, "Full"),
        ("Full", 1, 80, 16, 8, "Full"),
        ("Hybrid", 1, 80, 4, 1, "Replicate"),
        ("Replicate", 4, 80, 16, 8, "Replicate"),
    ],
)
def test_the_least_communication_that_fits_is_chosen(asked, billions, gib, world_size, worker_size, expected):
    assert choose_sharding(asked, billions * BILLION, gib * GIB, world_size, worker_size) == expected


def test_a_model_that_cannot_fit_is_refused_with_advice():
    message = fatal("ModelTooLarge", choose_sharding, "Replicate", 8 * BILLION, 80 * GIB, 8, 8)
    assert "119.2 GiB" in message and "Full" in message
    assert "more ranks" in fatal("ModelTooLarge", choose_sharding, "Auto", 8 * BILLION, 24 * GIB, 2, 2)


@pytest.mark.parametrize(
    ("shape", "shards", "dimension", "padded"),
    [
        ((8, 28672, 4096), 8, 0, 0),
        ((8, 28672, 4096), 64, 1, 0),
        ((8, 28672, 4096), 24, 0, 16 * 28672 * 4096),
        ((8, 7688, 4096), 64, 2, 0),
        ((60, 2816, 2048), 64, 0, 4 * 2816 * 2048),
        ((160, 1024, 2048), 64, 1, 0),
        ((8, 4096), 64, 0, 56 * 4096),
        ((), 4, 0, 0),
    ],
)
def test_a_stack_is_cut_where_the_ranks_share_it_evenly(shape, shards, dimension, padded):
    assert (shard_dimension(shape, shards), padding([shape], shards)) == (dimension, padded)


def test_padding_counts_against_a_ranks_memory():
    experts = [(8, 28672, 4096), (8, 4096, 14336)] * 32  # Mixtral 8x7B's

    def choose(world_size):
        return choose_sharding("Auto", sum(map(math.prod, experts)), 80 * GIB, world_size, 8, experts)

    assert choose(16) == choose(32) == "Full"
    message = fatal("ModelTooLarge", choose, 24)
    assert "84.0 GiB" in message and message.endswith("among 24 ranks; with sharding Full they fit on 32")


def test_the_size_that_is_advised_fits_and_need_not_be_a_power_of_two():
    experts = [(32, 2880, 5760), (32, 2880, 2880)] * 24  # gpt-oss-20b's

    def choose(world_size):
        return choose_sharding("Auto", sum(map(math.prod, experts)), 4 * GIB, world_size, 8, experts)

    assert fatal("ModelTooLarge", choose, 256).endswith("they fit on 240")
    assert choose(240) == "Full"
