"""However an array is cut into blocks, it is read as `json.loads` reads it whole."""

import json
import math
import random
from unittest.mock import Mock

import pytest

from drawbar.train import arrays
from drawbar.train.arrays import BrokenArray, array_objects

VALUES = [None, True, False, -math.inf, math.nan, -1.5e-30, 10**40, "", 'a "],[{" \\ \n🙂語' * 3, "\ud83d"]


def random_array(rng):
    def value(depth):
        if not depth or rng.random() < 0.4:
            return rng.choice(VALUES)
        inner = [value(depth - 1) for _ in range(rng.randrange(4))]
        return inner if rng.random() < 0.5 else dict(enumerate(inner))

    items = [{"id": number, "value": value(3)} for number in range(rng.randrange(5))]
    return json.dumps(items, indent=rng.choice([None, 0, 20]), ensure_ascii=rng.random() < 0.5)


def cut(text, size):
    return (text[start : start + size] for start in range(0, len(text), size))


def outcome(text, size):
    try:
        return repr(list(array_objects(cut(text, size))))
    except BrokenArray as error:
        return f"refused: {error}"


def test_an_array_gives_its_objects_and_their_lines():
    rng = random.Random(1)
    for _ in range(300):
        text = random_array(rng)
        found = list(array_objects(cut(text, rng.randint(1, 40))))
        assert repr([row for _, row in found]) == repr(json.loads(text))
        for number, (place, _) in enumerate(found):
            line = 1 + text.count("\n", 0, text.rindex("{", 0, text.index(f'"id": {number}')))
            assert place == f"line {line}, item {number + 1}"


def test_a_damaged_array_is_refused_exactly_if_it_is_no_array_of_objects():
    rng, refusals = random.Random(2), 0
    for _ in range(1000):
        text = random_array(rng)
        at = rng.randrange(1, len(text))
        text = text[:at] + rng.choice(["", text[at + 1 :], rng.choice(',"{}]x') + text[at:]])
        try:
            valid = all(isinstance(each, dict) for each in json.loads(text))
        except ValueError:
            valid = False
        whole = outcome(text, len(text))
        assert whole.startswith("refused") != valid, text
        assert outcome(text, rng.randint(1, 40)) == whole, text
        refusals += not valid
    assert 100 < refusals < 900


@pytest.mark.parametrize("broken", ['{"a": tru}', '{"a": "open}', '{"a": 1'])
def test_a_broken_item_is_refused_without_reading_the_rest(broken):
    blocks = cut(f"[{broken}" + ', {"a": "b"}' * 1000 + "]", 100)
    with pytest.raises(BrokenArray, match="line 1, item 1: not valid JSON"):
        list(array_objects(blocks))
    assert len(list(blocks)) > 100


def test_a_huge_item_is_not_parsed_again_for_each_block(monkeypatch):
    monkeypatch.setattr(arrays, "_DECODER", decoder := Mock(wraps=json.JSONDecoder()))
    item = {"text": "x" * 100_000}
    assert list(array_objects(cut(json.dumps([item]), 100))) == [("line 1, item 1", item)]
    assert decoder.raw_decode.call_count < 20
