import random
from functools import partial
from itertools import islice, permutations

import pytest

from benchmarks import checkpoint_disk
from benchmarks.checkpoint_disk import disk_turns, orders, play, share_of_disk
from drawbar.checkpoint.rate import Rate


def noisy_rounds(count, seed, **seconds):
    chance = random.Random(seed)
    return [{name: each * chance.uniform(0.7, 1.3) for name, each in seconds.items()} for _ in range(count)]


def test_the_disk_is_credited_with_its_best_settings_median():
    rounds = [{"ours": 2.0, "deep": 1.9, "shallow": each} for each in (0.1, 1.6, 1.7)]
    assert share_of_disk(rounds, "ours").value == pytest.approx(0.8)


def test_a_tool_may_beat_the_disk():
    assert share_of_disk([{"ours": 1.0, "disk": 1.5}], "ours") == pytest.approx((1.5, 1.5, 1.5))


def test_many_rounds_tell_a_miss_from_a_pass_where_a_few_do_not():
    rounds = noisy_rounds(100, 0, ours=1.25, a=1.0, b=1.0, c=1.0)
    few, many = share_of_disk(rounds[:5], "ours"), share_of_disk(rounds, "ours")
    assert few.high - few.low > 2 * (many.high - many.low)
    assert many.low < many.value < many.high < 0.9


@pytest.mark.parametrize(("least", "seconds", "count"), [(3, 0, 3), (1, 19, 7), (8, 19, 8)])
def test_whole_rounds_are_played_until_both_the_count_and_the_time_are_reached(least, seconds, count):
    taken = []

    def turn(name, save):
        taken.append(name)
        return {"save": save, "load": -save}

    turns = {name: partial(turn, name, save) for name, save in {"a": 1, "b": 2, "c": 3}.items()}
    played = play(turns, least, seconds, clock=lambda: len(taken))
    assert played == {
        "save": [{"a": 1, "b": 2, "c": 3}] * count,
        "load": [{"a": -1, "b": -2, "c": -3}] * count,
    }
    assert len({tuple(taken[start : start + 3]) for start in range(0, len(taken), 3)}) == min(count, 6)


def test_the_disks_turns_leave_no_file(tmp_path):
    played = play(disk_turns(tmp_path, 1 << 20), least=1, seconds=0)
    assert list(played["save"][0]) == ["disk, 1 x 8 MiB", "disk, 8 x 8 MiB", "disk, 2 x 32 MiB"]
    assert not list(tmp_path.iterdir())


def test_the_disks_times_are_the_size_over_its_rates(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_disk, "measure_rate", lambda *_: Rate(write=10, read=50, io="direct"))
    assert [turn() for turn in disk_turns(tmp_path, 100).values()] == [{"save": 10, "load": 2}] * 3


def test_no_order_comes_again_before_all_have():
    assert sorted(islice(orders("abc"), 6)) == sorted(permutations("abc"))


def test_the_interval_holds_nine_in_ten_resamplings():
    # The median of 101 draws from 0 to 100 has a standard deviation of 5, and 90% lie within 1.645 of them.
    share = share_of_disk([{"ours": 1, "disk": seconds} for seconds in range(101)], "ours")
    assert share == pytest.approx((50, 42, 58), abs=1)


def test_the_turns_name_what_is_timed():
    played = play({"a": lambda: {"lost": 1}, "b": lambda: {"lost": 2}}, least=2)
    assert played == {"lost": [{"a": 1, "b": 2}] * 2}
