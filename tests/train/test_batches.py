import pytest

from drawbar.train.batches import IGNORED, Batches, prefetched
from drawbar.train.schedule import learning_rate, shuffled
from drawbar_api.train import Optimizer
from tests.train.support import PROSE, chat, corpus_of, fatal, jsonl, train_spec, written


def sequences(batch):
    rows = [
        zip(part.inputs.tolist(), part.targets.tolist(), strict=True) for part in batch.passes if part.counted
    ]
    return [(bytes(inputs), tuple(targets)) for part in rows for inputs, targets in part]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_an_epoch_takes_every_sequence_once(count):
    assert sorted(shuffled(position, count, 0, 0) for position in range(count)) == list(range(count))


def test_the_order_is_fixed_by_seed_and_epoch():
    orders = [
        [shuffled(at, 1000, seed, epoch) for at in range(5)] for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    # A job that is resumed by a later release must go on in the same order.
    assert orders[0] == [723, 801, 82, 772, 330]
    assert len({tuple(order) for order in orders}) == 3


@pytest.mark.parametrize(("world_size", "micro_batch"), [(2, None), (3, 1), (4, 3), (7, None), (7, 2)])
def test_the_ranks_share_the_same_global_batch_at_any_size(tmp_path, world_size, micro_batch):
    corpus = corpus_of(written(tmp_path / "a.txt", PROSE[:400]))
    alone = Batches(corpus, train_spec(globalBatch=5), 0, 1)
    spec = train_spec(globalBatch=5, microBatch=micro_batch)
    for step in (0, 4, 10**9):
        parts = [Batches(corpus, spec, rank, world_size).training(step) for rank in range(world_size)]
        assert sorted(row for part in parts for row in sequences(part)) == sorted(
            sequences(alone.training(step))
        )
        assert len({len(part.passes) for part in parts}) == 1
        assert all(len(each.inputs) <= (micro_batch or 5) for part in parts for each in part.passes)
        assert sum(part.tokens for part in parts) == parts[-1].global_counted == 5 * 16


def test_the_held_out_end_is_all_validated_and_never_trained_on(tmp_path):
    corpus = corpus_of(written(tmp_path / "a.txt", "t" * 150 + "v" * 48))
    spec = train_spec(data={"sample": True, "validationFraction": 0.25})
    batches = Batches(corpus, spec, 0, 1)
    trained = {token for step in range(100) for _, row in sequences(batches.training(step)) for token in row}
    assert trained == {ord("t")}
    targets = [token for batch in batches.validation() for _, row in sequences(batch) for token in row]
    assert bytes(token for token in targets if token != IGNORED) == b"v" * 47 + b"\n\0"


def test_a_chat_batch_predicts_the_answers_alone(tmp_path):
    corpus = corpus_of(
        written(tmp_path / "a.jsonl", jsonl([chat("Q", "yes"), chat("Why?", "n")])), format="Chat"
    )
    batch = Batches(corpus, train_spec(globalBatch=2), 0, 1).training(0)
    pairs = {
        tuple((chr(seen), chr(target)) for seen, target in zip(*row, strict=True) if target != IGNORED)
        for row in sequences(batch)
    }
    assert pairs == {((" ", "y"), ("y", "e"), ("e", "s"), ("s", "\0")), ((" ", "n"), ("n", "\0"))}
    assert batch.global_counted == 6


def test_less_text_than_one_sequence_is_refused(tmp_path):
    corpus = corpus_of(written(tmp_path / "a.txt", "short"))
    assert "sequenceLength" in fatal("TooLittleData", Batches, corpus, train_spec(), 0, 1)


@pytest.mark.parametrize("steps", [range(0), range(3, 4), range(16), range(5, 30)])
def test_prefetching_keeps_the_order(steps):
    assert list(prefetched(str, steps)) == list(map(str, steps))


def test_the_rate_rises_to_its_peak_and_ends_at_its_floor():
    optimizer = Optimizer(learning_rate=1.0, warmup_steps=4)
    rates = [learning_rate(step, 15, optimizer) for step in (0, 3, 4, 9, 14)]
    assert rates == pytest.approx([0.25, 1, 1, 0.55, 0.1])
