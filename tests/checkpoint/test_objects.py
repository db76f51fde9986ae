"""The modules, objects and containers that training scripts really hold."""

import enum
from collections import defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from drawbar.checkpoint import StateMismatch, load, read_manifest, save
from tests.checkpoint.states import Box, frozen


def test_containers_of_every_kind_are_filled_in_place_at_any_depth(tmp_path):
    saved = {"window": deque([1, 2], 5), "seen": {1}, "raw": bytearray(b"x"), "log": [1], "a": np.ones(2)}
    save(saved | {"nested": {"deep": saved}}, tmp_path / "c")
    outer, inner = (
        {"window": deque([9], 5), "seen": {9}, "raw": bytearray(b"yy"), "log": [], "a": np.zeros(2)}
        for _ in range(2)
    )
    load(outer | {"nested": {"deep": dict(inner)}}, tmp_path / "c")
    assert frozen(outer) == frozen(inner) == frozen(saved)


def test_a_container_that_cannot_hold_what_was_saved_is_replaced(tmp_path):
    saved = {"logs": {"train": [1], "valid": [2]}, "a": [3], "b": [4], "window": deque([1, 2, 3], 3)}
    save(saved, tmp_path / "c")
    one, other = [], []
    state = {"logs": {"train": one, "valid": one}, "a": other, "b": other, "window": deque(maxlen=2)}
    load(state, tmp_path / "c")
    assert frozen(state) == frozen(saved)


Phase = enum.IntEnum("Phase", ["WARM", "MAIN"])
Best = namedtuple("Best", ["loss", "step"])


def test_a_value_gets_the_type_of_the_one_that_it_replaces(tmp_path):
    def state(phase, step):
        inner = {"phase": phase, "counts": defaultdict(int, a=step), "best": Best(0.5, step)}
        return {"inner": inner, "best": Best(torch.tensor(step), step), "phase": phase}

    save(state(Phase.MAIN, 7), tmp_path / "c")
    load(target := state(Phase.WARM, 0), tmp_path / "c")
    assert frozen(target) == frozen(state(Phase.MAIN, 7))

    save({"phase": 99, "best": (1, 2, 3)}, tmp_path / "c")
    load(target := {"phase": Phase.WARM, "best": Best(0, 0)}, tmp_path / "c")
    assert frozen(target) == frozen({"phase": 99, "best": (1, 2, 3)})


@pytest.mark.parametrize("lookup", [dict.get, dict.__getitem__])
def test_an_attribute_dict_and_a_numpy_step_are_saved(tmp_path, lookup):
    Settings = type("Settings", (dict,), {"__getattr__": lookup})
    save({"settings": Settings(lr=2)}, tmp_path / "c", step=np.int64(3))
    load({"settings": (settings := Settings(lr=0))}, tmp_path / "c")
    assert (settings.lr, read_manifest(tmp_path / "c").step) == (2, 3)


class Meter(Box):
    def load_state_dict(self, state):
        self.content.zero_()
        self.content += state["content"]


def test_an_object_that_clears_itself_first_still_gets_what_was_saved(tmp_path):
    save({"meter": Meter(torch.ones(2))}, tmp_path / "c")
    load({"meter": (meter := Meter(torch.zeros(2)))}, tmp_path / "c")
    assert meter.content.tolist() == [1, 1]


def test_an_object_that_takes_the_tensors_over_keeps_its_own(tmp_path):
    save({"box": Box(torch.tensor([1, torch.nan]))}, tmp_path / "c")
    load({"box": (box := Box(own := nn.Parameter(torch.zeros(2))))}, tmp_path / "c")
    assert box.content is own and own[0] == 1


def patched(seed, change):
    torch.manual_seed(seed)
    module = nn.Linear(2, 2)
    whole = module.state_dict
    module.state_dict = lambda: change(whole())
    return module


@pytest.mark.parametrize(
    ("change", "restored"),
    [
        (lambda state: {key: value.clone() for key, value in state.items()}, ["weight", "bias"]),
        (lambda state: {"bias": state["bias"].clone()}, ["bias"]),
        (lambda state: {"renamed": state["bias"]}, ["bias"]),
    ],
    ids=["copies", "a part", "another name"],
)
def test_a_module_that_chooses_its_own_state_gets_it_back(tmp_path, change, restored):
    source, target = patched(0, change), patched(1, change)
    save({"model": source}, tmp_path / "c")
    load({"model": target}, tmp_path / "c")
    assert [name for name, each in target.named_parameters() if each.equal(getattr(source, name))] == restored


def test_a_module_that_would_drop_its_own_state_is_an_error(tmp_path):
    module = patched(0, lambda state: {"renamed": state["bias"].clone()})
    save({"model": module}, tmp_path / "c")
    with pytest.raises(StateMismatch, match="'renamed' in state_dict, and does not take it back"):
        load({"model": module}, tmp_path / "c")


def test_a_hook_may_leave_frozen_weights_out(tmp_path):
    source, target = (nn.Linear(2, 2) for _ in range(2))
    for module in (source, target):
        module.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("weight"))
    save({"model": source}, tmp_path / "c")
    load({"model": target}, tmp_path / "c")
    assert target.bias.equal(source.bias) and not target.weight.equal(source.weight)


def stepped(kind, size):
    weight = nn.Parameter(torch.ones(size))
    weight.grad = torch.ones(size)
    optimizer = kind([weight])
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("saved", "kind", "size", "message"),
    [
        (torch.optim.SGD, torch.optim.AdamW, 2, "is AdamW, but was saved by an optimizer with no betas"),
        (torch.optim.AdamW, torch.optim.SGD, 2, "no momentum"),
        (torch.optim.AdamW, torch.optim.AdamW, 3, r"exp_avg was saved as \[2\], but its parameter is \[3\]"),
    ],
)
def test_the_state_of_another_optimizer_is_refused_before_anything_changes(
    tmp_path, saved, kind, size, message
):
    save({"first": torch.ones(1), "optimizer": stepped(saved, 2)}, tmp_path / "c")
    state = {"first": torch.zeros(1), "optimizer": stepped(kind, size)}
    with pytest.raises(StateMismatch, match=message):
        load(state, tmp_path / "c")
    assert state["first"] == 0


def test_an_optimizer_from_elsewhere_may_keep_moments_of_any_shape(tmp_path):
    class LowRank(torch.optim.AdamW): ...

    save({"optimizer": stepped(LowRank, 2)}, tmp_path / "c")
    load({"optimizer": (optimizer := stepped(LowRank, 3))}, tmp_path / "c")
    assert [state["exp_avg"].shape for state in optimizer.state.values()] == [(2,)]
