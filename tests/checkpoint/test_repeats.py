"""The parser that skips repeated objects must agree with `json.loads` on every text."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from drawbar.checkpoint.repeats import loads_sharing

TEXTS = st.text('a{}":,\\ \ud800', max_size=3)
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.0, float("nan")]) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)


@st.composite
def documents(draw):
    few = draw(st.lists(st.dictionaries(TEXTS, VALUES, max_size=2) | VALUES, min_size=1, max_size=2))
    field = draw(st.dictionaries(TEXTS, st.sampled_from(few), max_size=5) | VALUES)
    document = {**draw(st.dictionaries(TEXTS, VALUES, max_size=1)), "field": field, "last": few[0]}
    return json.dumps(document, **draw(st.sampled_from([{}, {"indent": "\t"}, {"separators": (",", ":")}])))


def outcome(parse, text):
    try:
        value = parse(text)
    except ValueError:
        return "refused"
    # By its text, since 1 == 1.0 == True, and NaN equals nothing.
    return json.dumps(value) if isinstance(value, dict) else "refused"


def agree(text):
    return outcome(lambda text: loads_sharing(text, "field"), text) == outcome(json.loads, text)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(documents())
@example('{"field":{"a":{"x":"}1"},"b":{"x":"}2"},"c":{"x":"}1"}}}')
@example('{"field":{"a":{"x":{},"y":1},"b":{"x":{},"y":2},"a":{}},"field":{}}')
def test_any_document_gives_what_json_gives(text):
    assert outcome(json.loads, text) != "refused"
    assert agree(text)


@pytest.mark.parametrize("stray", ["", *'{}[]:,"1 \f'])
def test_any_slip_is_refused_or_read_as_json_reads_it(stray):
    text = '{"n": 1, "field": {"a": {"x": [1]}, "b": {"x": [1]}, "c": {}}, "z": {}}\n'
    for at in range(len(text)):
        for slipped in (text[:at] + stray + text[at:], text[:at] + stray + text[at + 1 :], text[:at] + stray):
            assert agree(slipped), slipped


def test_only_the_fields_objects_are_shared():
    entries = {"a": {"x": [1]}, "b": {"x": [2]}, "c": {"x": [1]}}
    document = loads_sharing(json.dumps({"other": entries, "field": entries}), "field")
    assert document["field"]["a"] is document["field"]["c"]
    assert document["other"]["a"] is not document["other"]["c"]
