import pytest

from drawbar.train.sharding import choose_sharding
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
