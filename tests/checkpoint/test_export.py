import base64
import json
import zlib
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from drawbar.checkpoint import Damaged, StateMismatch, StorageError, model_files, save, verify
from drawbar.checkpoint import export as exporting
from drawbar.checkpoint.export import describe_model, export
from drawbar.checkpoint.published import Publisher
from tests.checkpoint.states import frozen
from tests.ranks import run_ranks

SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = {**SIZES, "intermediate_size": 24, "num_key_value_heads": 1}
CONFIGS = {
    "llama": {"model_type": "llama", **LLAMA, "tie_word_embeddings": False},
    "tied llama": {"model_type": "llama", **LLAMA, "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", **SIZES, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": {"model_type": "mixtral", **LLAMA, "num_local_experts": 3},
}
TOKENS = torch.tensor([[1, 5, 9, 30]])
DESCRIBED = {"huggingface": {"config": {"model_type": "llama"}}}


def new_model(settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def from_pretrained(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("settings", CONFIGS.values(), ids=CONFIGS)
def test_an_export_loads_with_from_pretrained_and_gives_the_same_logits(tmp_path, settings):
    model = new_model(settings)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    save(state, tmp_path / "c", metadata=describe_model(model.config))
    export(tmp_path / "c", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", "model.safetensors"]
    assert torch.equal(from_pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


def save_sharded(weights, path, metadata):
    mesh = init_device_mesh("cpu", (3,))
    sharded = {name: distribute_tensor(t, mesh, [Shard(t.ndim - 1)]) for name, t in weights.items()}
    save({"model": sharded}, path, metadata=metadata)


def test_a_sharded_checkpoint_exports_in_slabs_to_several_files_with_its_tokenizer(tmp_path, monkeypatch):
    model = new_model(CONFIGS["llama"])
    words = Tokenizer(models.WordLevel({"?": 0, "über": 1, "all": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}")
    metadata = describe_model(model.config, tokenizer, transformers.GenerationConfig(max_new_tokens=7))
    run_ranks(3, save_sharded, model.state_dict(), tmp_path / "c", metadata)

    monkeypatch.setattr(exporting, "_SLAB", 1000)
    export(tmp_path / "c", tmp_path / "out", shard_bytes=8000)
    assert len(list((tmp_path / "out").glob("model-*-of-*.safetensors"))) > 2
    exported = from_pretrained(tmp_path / "out")
    assert torch.equal(exported(TOKENS).logits, model(TOKENS).logits)
    assert exported.generation_config.max_new_tokens == 7
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (again.encode("all über"), again.chat_template) == ([2, 1], "{{ messages }}")


def test_floats_are_converted_on_request_and_the_config_says_so(tmp_path):
    weights = {
        "count": torch.arange(3),
        "w": torch.randn(5, 3),
        "s": torch.tensor(1.5),
        "e": torch.ones(0, 2),
    }
    save({"model": weights}, tmp_path / "c", metadata=DESCRIBED)
    export(tmp_path / "c", tmp_path / "out", dtype="bfloat16")
    expected = {name: t.bfloat16() if t.is_floating_point() else t for name, t in weights.items()}
    assert frozen(load_file(tmp_path / "out/model.safetensors")) == frozen(expected)
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"


def test_only_an_earlier_model_is_replaced_and_only_by_a_whole_one(tmp_path):
    for value in (1, 2, 3):
        save({"model": {"w": torch.full((2,), value)}}, tmp_path / f"c{value}", metadata=DESCRIBED)
    with (tmp_path / "c3/rank-00000.safetensors").open("r+b") as shard:
        shard.write(b"x")
    out = tmp_path / "out"
    out.mkdir()
    export(tmp_path / "c1", out)
    with pytest.raises(StorageError, match="is not empty"):
        export(tmp_path / "c2", out)
    with pytest.raises(StorageError, match="something other than a model"):
        export(tmp_path / "c2", tmp_path / "c1", replace=True)
    export(tmp_path / "c2", out, replace=True)
    with pytest.raises(Damaged):
        export(tmp_path / "c3", out, replace=True)
    assert load_file(out / "model.safetensors")["w"].tolist() == [2, 2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c1", "c2", "c3", "out"]


@pytest.mark.parametrize("inside", [".", "runs/latest"])
@pytest.mark.parametrize("meanwhile", [False, True])
def test_no_checkpoint_is_deleted_with_an_earlier_model(tmp_path, monkeypatch, inside, meanwhile):
    def save_inside():
        save({"model": {"w": torch.zeros(2)}}, out / inside, metadata=DESCRIBED)

    save({"model": {"w": torch.ones(2)}}, source := tmp_path / "c", metadata=DESCRIBED)
    export(source, out := tmp_path / "out")
    if meanwhile:
        monkeypatch.setattr(exporting._ShardWriter, "write", lambda *_: save_inside())
    else:
        save_inside()
    with pytest.raises(StorageError, match=f"would delete the checkpoint {out / inside}$"):
        export(source if meanwhile else out / inside, out, replace=True)
    verify(out / inside)
    assert load_file(out / "model.safetensors")["w"].tolist() == [1, 1]


@pytest.mark.parametrize("config", [transformers.LlamaConfig(), "config.json"], ids=["object", "path"])
def test_a_config_of_the_wrong_type_is_named_and_condemns_no_checkpoint(tmp_path, config):
    save({"model": {"w": torch.ones(2)}}, tmp_path / "c")
    with pytest.raises(TypeError, match=f"config is a {type(config).__name__}"):
        export(tmp_path / "c", tmp_path / "out", config=config)


def test_the_mapping_that_this_error_advises_gives_the_same_logits(tmp_path):
    save({"model": (model := new_model(CONFIGS["tied llama"]))}, tmp_path / "c")
    export(tmp_path / "c", tmp_path / "out", config=model.config.to_dict())
    assert torch.equal(from_pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("name", ["../escaped", "{folder}/escaped", "modeling.py", "large.json"])
def test_a_manifest_cannot_make_the_export_write_elsewhere_or_without_bound(tmp_path, monkeypatch, name):
    monkeypatch.setattr("drawbar.checkpoint.model_files._LARGEST_IN_ALL", 1000)
    packed = base64.b64encode(zlib.compress(bytes(5000 if name == "large.json" else 5))).decode()
    metadata = {"huggingface": {"config": {}, "files": {name.format(folder=tmp_path): packed}}}
    save({"model": {"w": torch.ones(1)}}, tmp_path / "c", metadata=metadata)
    with pytest.raises(Damaged):
        export(tmp_path / "c", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["c"]


@pytest.mark.parametrize(
    "name", ["modeling.py", ".hidden", "two words.json", "model.safetensors", "model.safetensors.index.json"]
)
def test_a_file_that_an_export_would_refuse_is_not_described(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=name):
        describe_model(transformers.LlamaConfig(), other_files=[tmp_path / name])


def test_other_files_may_not_share_a_name_or_exceed_the_limit(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="2 of the files are named 'LICENSE'"):
        describe_model(transformers.LlamaConfig(), other_files=["a/LICENSE", "b/LICENSE"])
    (notes := tmp_path / "notes.txt").write_bytes(bytes(1000))
    monkeypatch.setattr(model_files, "_LARGEST_IN_ALL", 1000)
    described = describe_model(transformers.LlamaConfig(), other_files=[notes])
    assert model_files.saved_files(described) == {"notes.txt": bytes(1000)}
    with pytest.raises(ValueError, match="the limit is 1,000"):
        describe_model(transformers.LlamaConfig(), None, transformers.GenerationConfig(), other_files=[notes])
    notes.write_bytes(bytes(1001))
    with mock.patch("shutil.copyfile", side_effect=AssertionError), pytest.raises(ValueError, match="1,001"):
        describe_model(transformers.LlamaConfig(), other_files=[notes])


def tensors_in(folder):
    return frozen(
        dict(sorted(pair for path in folder.glob("*.safetensors") for pair in load_file(path).items()))
    )


PUBLISHED = CONFIGS | {
    "a renamed head": {"model_type": "gpt_neox", **SIZES, "intermediate_size": 24},
    "an infinite setting": {
        "model_type": "mamba2",
        "vocab_size": 37,
        "hidden_size": 16,
        "num_hidden_layers": 2,
    }
    | {"num_heads": 2, "head_dim": 16, "n_groups": 1, "state_size": 4},
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("settings", PUBLISHED.values(), ids=PUBLISHED)
def test_a_published_export_holds_what_save_pretrained_writes(tmp_path, settings, dtype):
    model = new_model(settings)
    save({"model": model}, tmp_path / "c", metadata=describe_model(model.config))
    # So small that a layer's experts fill several files.
    export(tmp_path / "c", tmp_path / "out", dtype=dtype, published=True, shard_bytes=2000)
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path / "theirs")
    assert tensors_in(tmp_path / "out") == tensors_in(tmp_path / "theirs")
    assert frozen(from_pretrained(tmp_path / "out").state_dict()) == frozen(model.state_dict())


def converted_while_publishing(model, tmp_path, monkeypatch):
    """The weights that each conversion took whole, in an export of a sharded checkpoint in tiny slabs."""
    run_ranks(3, save_sharded, model.state_dict(), tmp_path / "c", describe_model(model.config))
    convert, read = Publisher.convert, []

    def watched(self, tensors):
        read.append(sorted(key for key, tensor in tensors.items() if not tensor.is_meta))
        return convert(self, tensors)

    monkeypatch.setattr(Publisher, "convert", watched)
    monkeypatch.setattr(exporting, "_SLAB", 1000)
    export(tmp_path / "c", tmp_path / "out", published=True, shard_bytes=2000)
    model.save_pretrained(tmp_path / "theirs")
    assert tensors_in(tmp_path / "out") == tensors_in(tmp_path / "theirs")
    assert torch.equal(from_pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)
    return [keys for keys in read if keys]


def test_experts_are_published_in_slabs_and_no_stack_is_held_whole(tmp_path, monkeypatch):
    assert converted_while_publishing(new_model(CONFIGS["mixtral"]), tmp_path, monkeypatch) == []


def test_other_weights_beside_the_experts_are_converted_once_and_a_layer_at_a_time(tmp_path, monkeypatch):
    experts = {"num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "n_group": 1}
    model = new_model({"model_type": "sarvam_moe", **LLAMA, **experts, "head_dim": 8, "pad_token_id": 0})
    monkeypatch.setattr(exporting, "alive", alive := mock.Mock())
    attention = [[f"model.layers.{n}.self_attn.{each}_proj.weight" for each in "kqv"] for n in (0, 1)]
    assert converted_while_publishing(model, tmp_path, monkeypatch) == attention
    assert alive.call_count >= sum(model.get_parameter(name).nbytes for name in attention[0]) * 2 / 1000


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("llama4", {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 8}, "Llama4ForCausalLM"),
        ("emu3", {"pad_token_id": 0}, "Emu3ForCausalLM"),
    ],
)
def test_a_text_part_saved_with_its_whole_models_config_is_published_as_itself(
    tmp_path, kind, text, expected
):
    config = transformers.AutoConfig.for_model(kind, text_config=LLAMA | text, architectures=["Whole"])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    save({"model": model}, tmp_path / "c", metadata=describe_model(config))
    export(tmp_path / "c", tmp_path / "out", published=True)
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [expected]
    assert torch.equal(from_pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "t5"}, "no causal language model"),
        ({"model_type": "unheard-of"}, "unheard-of"),
        ({"num_hidden_layers": 1}, "MixtralForCausalLM has no weight model.layers.1."),
        ({"num_hidden_layers": 3}, "has a weight model.layers.2.* that was not saved"),
        ({"num_local_experts": 4}, r"of shape \[3, "),
    ],
)
def test_weights_are_not_published_by_a_config_that_does_not_fit_them(tmp_path, change, expected):
    save({"model": new_model(CONFIGS["mixtral"])}, tmp_path / "c")
    with pytest.raises(StateMismatch, match=expected):
        export(tmp_path / "c", tmp_path / "out", config=CONFIGS["mixtral"] | change, published=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_publishing_loads_no_attention_that_the_config_names(tmp_path, key):
    save({"model": new_model(CONFIGS["llama"])}, tmp_path / "c")
    export(tmp_path / "c", tmp_path / "out", config=CONFIGS["llama"] | {key: "absent"}, published=True)
    assert "lm_head.weight" in load_file(tmp_path / "out/model.safetensors")


WRAPPED = {
    "averaged": torch.optim.swa_utils.AveragedModel,
    "compiled": lambda model: torch.compile(model, backend="eager").state_dict(),
    "twice": lambda model: torch.nn.DataParallel(torch.nn.DataParallel(model)).state_dict(),
}


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_the_model_inside_a_wrapper_is_exported(tmp_path, wrap, published):
    model = new_model(CONFIGS["tied llama"])
    save({"model": wrap(model)}, tmp_path / "c", metadata=describe_model(model.config))
    export(tmp_path / "c", tmp_path / "out", published=published)
    assert torch.equal(from_pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("published", [False, True])
def test_weights_that_layers_share_are_exported_for_each(tmp_path, published):
    model = new_model(CONFIGS["tied llama"])
    model.model.layers[1].mlp = model.model.layers[0].mlp
    save({"model": model}, tmp_path / "c", metadata=describe_model(model.config))
    export(tmp_path / "c", tmp_path / "out", published=published)
    assert torch.equal(from_pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)
    assert "lm_head.weight" not in load_file(tmp_path / "out/model.safetensors")


@pytest.mark.parametrize(
    "name",
    ["base_model.model.q.lora_A.weight", "base_model.model.q.ia3_l.default", "model.q.lora_A.default.weight"],
)
def test_a_model_with_adapters_is_not_exported(tmp_path, name):
    save({"model": {name: torch.ones(1)}}, tmp_path / "c", metadata=DESCRIBED)
    with pytest.raises(StateMismatch, match="merge_and_unload"):
        export(tmp_path / "c", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_names_that_only_resemble_pefts_are_exported(tmp_path):
    names = ["base_model.model.norm.weight", "model.base_layer.weight", "model.q.lora_A.weight"]
    save({"model": {name: torch.ones(1) for name in names}}, tmp_path / "c", metadata=DESCRIBED)
    export(tmp_path / "c", tmp_path / "out")
    assert sorted(load_file(tmp_path / "out/model.safetensors")) == names


def save_own_weight(path):
    save({"model": {"w": torch.tensor([torch.distributed.get_rank()])}}, path, metadata=DESCRIBED)


def test_an_export_says_if_the_ranks_weights_differed(tmp_path, caplog):
    run_ranks(2, save_own_weight, tmp_path / "c")
    export(tmp_path / "c", tmp_path / "out")
    assert "model differed between the ranks" in caplog.text
    assert load_file(tmp_path / "out/model.safetensors")["w"] == 0
