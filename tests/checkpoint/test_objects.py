"""The modules, objects and containers that training scripts really hold."""

import enum
from collections import Counter, OrderedDict, UserList, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from drawbar.checkpoint import StateMismatch, UnsupportedState, load, read_manifest, save
from tests.checkpoint.states import Box, frozen


def test_containers_of_every_kind_are_filled_in_place_but_not_those_that_are_only_on_record(tmp_path):
    def fresh():
        return {"window": deque([9], 5), "seen": {9}, "raw": bytearray(b"yy"), "log": [], "a": np.zeros(2)}

    saved = {"window": deque([1, 2], 5), "seen": {1}, "raw": bytearray(b"x"), "log": [1], "a": np.ones(2)}
    save(saved | {"record": {"arguments": saved}}, tmp_path / "c")
    own, arguments, record = fresh(), fresh(), {}
    record["arguments"] = arguments
    load(own | {"record": record}, tmp_path / "c")
    assert frozen(own) == frozen(record["arguments"]) == frozen(saved)
    assert frozen(arguments) == frozen(fresh())


def test_a_container_under_two_keys_stays_one_and_a_shorter_deque_is_replaced(tmp_path):
    saved = {"a": [3], "b": [3], "window": deque([1, 2, 3], 3)}
    save(saved, tmp_path / "c")
    state = {"a": (log := []), "b": log, "window": deque(maxlen=2)}
    load(state, tmp_path / "c")
    assert frozen(state) == frozen(saved) and state["a"] is state["b"] is log


@pytest.mark.parametrize("kind", [dict, OrderedDict, Counter])
def test_a_mapping_of_plain_values_gets_the_order_that_was_saved(tmp_path, kind):
    save({"recent": kind(c=1, new=1, a=1)}, tmp_path / "c")
    load({"recent": (recent := kind(a=0, stale=0, c=0))}, tmp_path / "c")
    assert list(recent.items()) == [("c", 1), ("new", 1), ("a", 1)]


@pytest.mark.parametrize(("kind", "order"), [(dict, ["a", "b"]), (OrderedDict, ["b", "a"])])
def test_among_mappings_of_tensors_only_an_ordered_one_does(tmp_path, kind, order):
    save({"tensors": kind(b=torch.tensor(2), a=torch.tensor(1))}, tmp_path / "c")
    load({"tensors": (tensors := kind(a=torch.tensor(0), b=torch.tensor(0)))}, tmp_path / "c")
    assert list(tensors) == order and (tensors["a"], tensors["b"]) == (1, 2)


Phase = enum.IntEnum("Phase", ["WARM", "MAIN"])
Best = namedtuple("Best", ["loss", "step"])


@pytest.mark.parametrize("kind", [dict, OrderedDict, Counter])
def test_a_mapping_keeps_its_own_keys_where_they_equal_the_saved_ones(tmp_path, kind):
    save({"counts": kind({Best(1, 2): 5, Phase.WARM: 6})}, tmp_path / "c")
    load({"counts": (counts := kind({Phase.WARM: 0, Best(1, 2): 0}))}, tmp_path / "c")
    assert [(type(key), count) for key, count in counts.items()] == [(Best, 5), (Phase, 6)]


def test_a_value_gets_the_type_of_the_one_that_it_replaces(tmp_path):
    def state(phase, step):
        return {"counts": defaultdict(int, a=step), "best": Best(torch.tensor(step), step), "phase": phase}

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


class Counter(Box):
    loads = 0

    def load_state_dict(self, state):
        self.loads += 1
        self.content = state["content"].add_(1)


def test_an_object_that_changes_its_tensors_otherwise_is_loaded_once(tmp_path):
    save({"counter": Counter(torch.ones(1))}, tmp_path / "c")
    load({"counter": (counter := Counter(torch.zeros(1)))}, tmp_path / "c")
    assert (counter.content, counter.loads) == (2, 1)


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
        (lambda state: {"renamed": state["bias"], "format": "v2"}, ["bias"]),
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


def test_a_module_may_add_a_tensor_that_it_has_not_registered(tmp_path):
    def with_scale(scale):
        return patched(0, lambda state: {**state, "scale": scale})

    save({"model": with_scale(torch.ones(1))}, tmp_path / "c")
    load({"model": with_scale(scale := torch.zeros(1))}, tmp_path / "c")
    assert scale == 1


def test_a_hook_may_leave_frozen_weights_out(tmp_path):
    source, target = (nn.Linear(2, 2) for _ in range(2))
    for module in (source, target):
        module.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("weight"))
    save({"model": source}, tmp_path / "c")
    load({"model": target}, tmp_path / "c")
    assert target.bias.equal(source.bias) and not target.weight.equal(source.weight)


def stepped(kind, size):
    model = nn.ParameterList([torch.ones(size)])
    model[0].grad = torch.ones(size)
    optimizer = kind(model.parameters())
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize(
    ("saved", "kind", "moments", "message"),
    [
        (torch.optim.SGD, torch.optim.AdamW, 2, "is AdamW, but was saved by an optimizer with no betas"),
        (torch.optim.AdamW, torch.optim.SGD, 2, "no momentum"),
        (torch.optim.AdamW, torch.optim.AdamW, 3, r"exp_avg was saved as \[3\], but its parameter is \[2\]"),
    ],
)
def test_the_state_of_another_optimizer_is_refused_before_anything_changes(
    tmp_path, saved, kind, moments, message
):
    save({"first": torch.ones(1), **with_moments(stepped(saved, 2), moments)}, tmp_path / "c")
    state = {"first": torch.zeros(1), **stepped(kind, 2)}
    with pytest.raises(StateMismatch, match=message):
        load(state, tmp_path / "c")
    assert state["first"] == 0


def with_moments(state, size):
    state["optimizer"].state[state["model"][0]]["exp_avg"] = torch.ones(size)
    return state


class LowRank(torch.optim.AdamW): ...


@pytest.mark.parametrize(
    ("kind", "keys"),
    [(LowRank, ["model", "optimizer"]), (torch.optim.AdamW, ["optimizer"])],
    ids=["from elsewhere", "of no module's parameters"],
)
def test_an_optimizer_may_have_moments_of_any_shape_if_it_is(tmp_path, kind, keys):
    saved, fresh = with_moments(stepped(kind, 2), 3), stepped(kind, 2)
    save({key: saved[key] for key in keys}, tmp_path / "c")
    load({key: fresh[key] for key in keys}, tmp_path / "c")
    assert fresh["optimizer"].state[fresh["model"][0]]["exp_avg"].shape == (3,)


def test_a_class_that_acts_as_a_list_is_saved_as_one_unless_it_holds_a_tensor(tmp_path):
    save({"milestones": UserList([2, UserList([3])])}, tmp_path / "saved")
    load(target := {"milestones": UserList([1])}, tmp_path / "saved")
    assert target == {"milestones": [2, [3]]}
    with pytest.raises(UnsupportedState, match=r"sums\.0"):
        save({"sums": UserList([torch.ones(1)])}, tmp_path / "saved")
