import json
import random
from collections import Counter, OrderedDict, deque
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from drawbar.checkpoint import StateMismatch, UnsupportedState, async_save, load, read_manifest, save
from drawbar.checkpoint.tensors import TORCH_DTYPES
from tests.checkpoint.states import Box, Net, bits, frozen, random_tensor, train, training_state


def loaded(path):
    state = {}
    load(state, path)
    return state


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("io", ["direct", "buffered"])
def test_every_dtype_and_shape_comes_back_bit_for_bit(tmp_path, monkeypatch, io, background):
    monkeypatch.setenv("DRAWBAR_CHECKPOINT_IO", io)
    shapes = [(), (0,), (3, 0, 2), (1,), (7, 3), (2, 3, 5, 7)]
    state = {
        f"{name}{list(shape)}": random_tensor(shape, dtype, seed)
        for name, dtype in TORCH_DTYPES.items()
        for seed, shape in enumerate(shapes)
    }
    state["several transfers"] = random_tensor((4_500_001,))
    saved = async_save(state, tmp_path / "c").result() if background else save(state, tmp_path / "c")

    target = {name: random_tensor(tensor.shape, tensor.dtype, 99) for name, tensor in state.items()}
    addresses = [tensor.data_ptr() for tensor in target.values()]
    load(target, tmp_path / "c")
    assert frozen(target) == frozen(state) == frozen(loaded(tmp_path / "c"))
    assert [tensor.data_ptr() for tensor in target.values()] == addresses
    assert saved.bytes == (tmp_path / "c/rank-00000.safetensors").stat().st_size
    assert saved.io in (io, "buffered")

    with safe_open(tmp_path / "c/rank-00000.safetensors", "pt") as shard:
        assert {name: bits(shard.get_tensor(name)) for name in shard.offset_keys()} == {
            name: bits(tensor) for name, tensor in state.items()
        }


VIEWS = {
    "transposed": lambda t: t.permute(2, 0, 1),
    "stepped": lambda t: t[1::2, :, ::3],
    "column": lambda t: t[:, 5, 7],
    "offset": lambda t: t[3:],
    "one element": lambda t: t[2:3, 4, 1],
    "conjugate": lambda t: torch.view_as_complex(t.view(-1, 2)).conj(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_tensors_are_saved_and_loaded_without_touching_their_neighbours(tmp_path, view):
    source = torch.randn(66, 130, 301)
    save({"odd": torch.ones(3), "t": view(source)}, tmp_path / "c")
    assert torch.equal(loaded(tmp_path / "c")["t"], view(source))

    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    view(expected).copy_(view(source))
    load({"odd": torch.ones(3), "t": view(target)}, tmp_path / "c")
    assert torch.equal(target, expected)


def test_an_expanded_tensor_is_saved_but_cannot_be_loaded_into(tmp_path):
    save({"t": torch.arange(3.0).expand(2, 3)}, tmp_path / "c")
    assert loaded(tmp_path / "c")["t"].tolist() == [[0, 1, 2], [0, 1, 2]]
    with pytest.raises(StateMismatch, match="share memory"):
        load({"t": torch.zeros(3).expand(2, 3)}, tmp_path / "c")


def test_tied_tensors_are_written_once_and_load_tied_or_apart(tmp_path):
    weight = torch.randn(1 << 18)
    assert save({"a": weight, "b": weight.detach()}, tmp_path / "c").bytes < 1.1 * weight.nbytes
    state = loaded(tmp_path / "c")
    assert state["a"] is state["b"]
    apart = {"a": torch.zeros(1 << 18), "b": torch.zeros(1 << 18)}
    load(apart, tmp_path / "c")
    assert torch.equal(apart["a"], weight) and torch.equal(apart["b"], weight)


def test_tensors_saved_apart_do_not_load_into_one(tmp_path):
    save({"a": torch.zeros(2), "b": torch.ones(2)}, tmp_path / "c")
    with pytest.raises(StateMismatch, match="b is tied to a"):
        load(dict.fromkeys("ab", torch.zeros(2)), tmp_path / "c")


def test_plain_values_keep_their_types(tmp_path):
    state = {
        "nested": {1: (2, [3, (4,)]), "1": None, (1, "a"): {2.5, "x"}, None: frozenset([1]), b"k": True},
        "numbers": [2**200, -0.0, 0.1, float("nan"), float("-inf"), 1 + 2j],
        "text": ["", "é\U0001f600\0\udc80", b"\xff\x00", bytearray(b"ab"), random.randbytes(70_000)],
        "containers": [OrderedDict(b=1, a=2), Counter({30: 2}), deque([1, 2], 5), (), {}, [], Path("a/b")],
        "like our own tags": {"tensor": "a", "dict": [["x", 1]]},
        "torch": [torch.bfloat16, torch.device("cuda:3"), torch.Size([2, 3])],
        "numpy": [
            np.float64(1.5),
            np.int8(-3),
            np.bool_(True),
            np.array(7),
            np.zeros((0, 2)),
            np.array(["é"]),
        ],
        "arrays": [np.arange(9000, dtype=">i4").reshape(90, 100).T, np.array(["2020"], "datetime64[D]")],
        "colliding": {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}, 0: torch.ones(2), "0": torch.ones(3)},
        "__metadata__": torch.ones(4),
    }
    save(state, tmp_path / "c")
    assert frozen(loaded(tmp_path / "c")) == frozen(state)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
KEYS = st.integers() | st.text() | st.tuples(st.integers(), st.binary())
TREES = st.recursive(
    LEAVES, lambda tree: st.lists(tree) | st.tuples(tree, tree) | st.dictionaries(KEYS, tree)
)


@settings(derandomize=True, database=None, max_examples=40, deadline=None)
@given(TREES)
def test_any_nesting_of_plain_values_comes_back(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("tree")
    save({"tree": tree}, path)
    assert frozen(loaded(path)["tree"]) == frozen(tree)


def test_random_generators_go_on_where_they_were(tmp_path):
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    twister = np.random.Generator(np.random.MT19937(4))
    states = [python.getstate(), legacy.get_state(), modern.bit_generator.state, twister.bit_generator.state]
    save({"states": states}, tmp_path / "c")
    expected = [generator.random() for generator in (python, legacy, modern, twister)]
    states = loaded(tmp_path / "c")["states"]
    python.setstate(states[0])
    legacy.set_state(states[1])
    modern.bit_generator.state, twister.bit_generator.state = states[2:]
    assert [generator.random() for generator in (python, legacy, modern, twister)] == expected


def test_the_callers_own_containers_are_filled(tmp_path):
    save({"inner": {"t": torch.ones(2), "n": 5, "new": [1]}, "log": [1, 2], "a": np.ones(2)}, tmp_path / "c")
    inner, log, array = {"t": torch.zeros(2), "n": 0, "stale": 1}, [9], np.zeros(2)
    load({"inner": inner, "log": log, "a": array}, tmp_path / "c")
    assert frozen(inner) == frozen({"t": torch.ones(2), "n": 5, "new": [1]})
    assert log == [1, 2] and array.tolist() == [1, 1]


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.1, amsgrad=True),
    "fused": lambda parameters: torch.optim.AdamW(parameters, torch.tensor(0.1), fused=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, 0.1),
    "NAdam": lambda parameters: torch.optim.NAdam(parameters, 0.1),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("steps", [0, 3])
def test_training_goes_on_exactly_in_a_fresh_model_and_optimizer(tmp_path, make, steps):
    model = Net(0)
    optimizer = make(model.parameters())
    train(model, optimizer, steps)
    model(torch.tensor([1])).sum().backward()
    save({"model": model, "optimizer": optimizer}, tmp_path / "c")
    optimizer.zero_grad()
    train(model, optimizer, 2, first=steps)

    fresh = Net(1)
    fresh_optimizer = make(list(fresh.parameters())[::-1])
    load({"optimizer": fresh_optimizer, "model": fresh}, tmp_path / "c")
    train(fresh, fresh_optimizer, 2, first=steps)
    assert training_state(fresh, fresh_optimizer) == training_state(model, optimizer)


def test_an_optimizer_that_has_moved_on_goes_back_in_its_own_memory(tmp_path):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, 1)
    expected = training_state(model, optimizer)
    save({"model": model, "optimizer": optimizer}, tmp_path / "c")
    model.unused.grad = torch.ones(3)
    train(model, optimizer, 1)
    address = optimizer.state[model.embed.weight]["exp_avg"].data_ptr()
    load({"model": model, "optimizer": optimizer}, tmp_path / "c")
    assert training_state(model, optimizer) == expected
    assert optimizer.state[model.embed.weight]["exp_avg"].data_ptr() == address


def test_float32_state_of_bfloat16_weights_is_not_rounded(tmp_path):
    weight, moment = nn.Parameter(torch.ones(5, dtype=torch.bfloat16)), torch.randn(5)
    optimizer, fresh = torch.optim.SGD([weight]), torch.optim.SGD([weight])
    optimizer.state[weight]["momentum_buffer"] = moment
    save({"optimizer": optimizer}, tmp_path / "c")
    load({"optimizer": fresh}, tmp_path / "c")
    assert frozen(fresh.state[weight]["momentum_buffer"]) == frozen(moment)


def test_state_dicts_and_their_objects_stand_for_each_other(tmp_path):
    model, fresh = Net(0), Net(1)
    optimizer, fresh_optimizer = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(fresh.parameters())
    train(model, optimizer, 2)
    save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "c")
    load({"model": fresh, "optimizer": fresh_optimizer}, tmp_path / "c")
    assert training_state(fresh, fresh_optimizer) == training_state(model, optimizer)


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    wrapped = Net(0)
    expected = frozen(wrapped.state_dict())
    wrapped.module[0] = checkpoint_wrapper(wrapped.module[0])
    wrapped.module[2] = torch.compile(wrapped.module[2], backend="eager")
    wrapped = torch.compile(nn.DataParallel(wrapped), backend="eager")
    save({"model": wrapped, "optimizer": torch.optim.SGD(wrapped.parameters())}, tmp_path / "c")
    bare = Net(1)
    load({"model": bare, "optimizer": torch.optim.SGD(bare.parameters())}, tmp_path / "c")
    assert frozen(bare.state_dict()) == expected
    assert "model.module.0.weight" in read_manifest(tmp_path / "c").tensors

    save({"model": (other := Net(2))}, tmp_path / "c")
    load({"model": wrapped}, tmp_path / "c")
    assert frozen(list(wrapped.parameters())) == frozen(list(other.parameters()))


class Calibrated(nn.Linear):
    table = None

    def get_extra_state(self):
        return self.table

    def set_extra_state(self, state):
        self.table = state


def test_a_modules_extra_state_and_load_hooks_take_effect(tmp_path):
    source = Calibrated(2, 2)
    source.table = {"scale": torch.randn(9), "calls": 3}
    save({"extra": source, "hooked": nn.Linear(1, 1)}, tmp_path / "c")
    target, hooked, calls = Calibrated(2, 2), nn.Linear(1, 1), []
    hooked.register_load_state_dict_post_hook(lambda *_: calls.append("loaded"))
    load({"extra": target, "hooked": hooked}, tmp_path / "c")
    assert frozen(target.table) == frozen(source.table)
    assert calls == ["loaded"]


def test_an_object_gets_what_was_saved_whatever_it_holds_now(tmp_path):
    content = {"grown": torch.arange(5), "milestones": Counter([3, 3])}
    save({"box": Box(content)}, tmp_path / "c")
    for box in (Box(), Box({"grown": torch.zeros(1), "other": torch.zeros(1)})):
        load({"box": box}, tmp_path / "c")
        assert frozen(box.content) == frozen(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t": torch.zeros(4)}, r"t is float32 \[4\], but was saved as float32 \[3\]"),
        ({"t": torch.zeros(3).half()}, "t is float16"),
        ({"n": torch.zeros(3)}, "n is a tensor, but was saved as"),
        ({"more": 1}, "the checkpoint lacks 'more'"),
        ({"model": nn.Linear(2, 2, bias=False)}, "nothing would receive the saved 'bias'"),
        ({"model": nn.Linear(2, 2, bias=False).state_dict()}, "nothing would receive the saved 'bias'"),
        ({"model": nn.Sequential(nn.Linear(2, 2))}, "lacks '0.weight'"),
        ({"n": torch.optim.SGD([torch.zeros(1)])}, "n is a SGD"),
    ],
)
def test_a_state_that_does_not_match_is_refused_before_anything_changes(tmp_path, change, message):
    save({"first": torch.ones(1), "t": torch.ones(3), "n": 1, "model": nn.Linear(2, 2)}, tmp_path / "c")
    state = {"first": torch.zeros(1), "t": torch.zeros(3), "n": 0, "model": nn.Linear(2, 2)} | change
    with pytest.raises(StateMismatch, match=message):
        load(state, tmp_path / "c")
    assert state["first"].item() == 0


def test_regrouped_parameters_are_refused(tmp_path):
    model = nn.Linear(2, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias]}]
    save({"model": model, "optimizer": torch.optim.SGD(groups)}, tmp_path / "c")
    with pytest.raises(StateMismatch, match="group 0 of optimizer does not match"):
        load({"model": model, "optimizer": torch.optim.SGD(groups[::-1])}, tmp_path / "c")
    with pytest.raises(StateMismatch, match="has 1 parameter groups, but was saved with 2"):
        load({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, tmp_path / "c")


def test_saved_keys_are_left_out_only_on_request_and_are_then_not_read(tmp_path):
    save({"model": torch.ones(10), "optimizer": torch.ones(8 << 20)}, tmp_path / "c")
    state = MappingProxyType({"model": torch.zeros(10)})
    with pytest.raises(StateMismatch, match="nothing would receive the saved 'optimizer'"):
        load(state, tmp_path / "c")
    assert load(state, tmp_path / "c", partial=True).bytes <= 2 << 20
    assert state["model"].sum() == 10


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"x": [object()]}, r"bad\.x\.0 is of type object"),
        (np.array([None]), "bad is of type ndarray"),
        (torch.zeros(2).to_sparse(), "sparse"),
        (torch.zeros(2, device="meta"), "no memory"),
        (nn.LazyLinear(2), "no memory"),
        ({torch.zeros(1): 1}, "of type Tensor"),
        (circular(), "contains itself"),
    ],
)
def test_what_cannot_be_saved_is_named_and_nothing_is_written(tmp_path, value, message):
    with pytest.raises(UnsupportedState, match=message):
        save({"bad": value}, tmp_path / "c")
    assert not list(tmp_path.iterdir())


def test_the_manifest_is_json_with_the_step_and_the_metadata(tmp_path):
    save({"t": torch.ones(2, 3)}, tmp_path / "c", step=7, metadata={"barrier": "é"})
    document = json.loads((tmp_path / "c/manifest.json").read_text())
    assert (document["format"], document["step"], document["world_size"]) == (1, 7, 1)
    assert document["tensors"] == {
        "t": {"dtype": "float32", "shape": [2, 3], "pieces": [[0, [0, 0], [2, 3]]]}
    }
    assert read_manifest(tmp_path / "c").metadata == {"barrier": "é"}
    with pytest.raises(UnsupportedState, match="metadata must be JSON"):
        save({}, tmp_path / "d", metadata={"x": object()})
