import json

import pytest
import torch
import transformers

from drawbar.checkpoint import save
from drawbar.checkpoint.configs import as_given, parse_config
from drawbar.checkpoint.export import export

GIVEN = {"model_type": "llama", "hidden_size": 16, "num_attention_heads": 2, "rope_theta": 50.0}


def test_a_renamed_setting_is_there_under_both_names():
    settings = as_given(parse_config(GIVEN), GIVEN)
    assert (settings["rope_theta"], settings["rope_parameters"]["rope_theta"]) == (50, 50)


def test_a_setting_that_building_changed_stays_changed():
    given = GIVEN | {"use_cache": True}
    config = parse_config(given)
    config.use_cache = False
    settings = as_given(config, given)
    assert (settings["use_cache"], settings["rope_theta"]) == (False, 50)


@pytest.mark.parametrize("other", [{"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn"}])
def test_nothing_comes_back_that_would_mean_another_model_or_none(other):
    config = parse_config(GIVEN)
    assert as_given(config, GIVEN | {"rope_scaling": other}) == json.loads(config.to_json_string())


def test_a_text_part_keeps_its_names_alone_and_within_the_whole():
    given = {"model_type": "llama4", "text_config": {"rope_theta": 50.0}}
    whole = parse_config(given)
    assert as_given(whole.text_config, given)["rope_theta"] == 50
    within = as_given(whole, given)["text_config"]
    assert (within["rope_theta"], within["rope_parameters"]["rope_theta"]) == (50, 50)


def test_nothing_is_kept_that_describes_the_original_folder():
    theirs = {
        "auto_map": {"AutoModelForCausalLM": "modeling_own.Own"},
        "transformers_weights": "consolidated.safetensors",
        "_attn_implementation": "someone/kernel",
        "torch_dtype": "bfloat16",
    }
    given = GIVEN | theirs | {"architectures": ["Own"]}
    config = parse_config(given)
    config.architectures = ["LlamaForCausalLM"]
    settings = as_given(config, given)
    assert not settings.keys() & theirs.keys()
    assert (settings["architectures"], settings["rope_theta"]) == (["LlamaForCausalLM"], 50)


def test_a_published_export_keeps_the_names_of_the_config_that_it_is_given(tmp_path):
    given = GIVEN | {"vocab_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
    save({"model": transformers.AutoModelForCausalLM.from_config(parse_config(given))}, tmp_path / "c")
    export(tmp_path / "c", tmp_path / "out", config=given, published=True)
    assert given.items() <= json.loads((tmp_path / "out/config.json").read_text()).items()


def test_a_model_that_transformers_takes_for_another_type_keeps_its_names():
    given = GIVEN | {"model_type": "mistral", "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    settings = as_given(parse_config(given), given)
    assert (settings["model_type"], settings["rope_theta"]) == ("ministral", 50)


def test_nothing_is_kept_that_describes_a_part_of_the_original():
    given = {"model_type": "gemma3", "text_config": {"torch_dtype": "bfloat16", "auto_map": {"a": "b.C"}}}
    assert not as_given(parse_config(given), given)["text_config"].keys() & {"torch_dtype", "auto_map"}


@pytest.mark.parametrize(("dtype", "expected"), [("float16", "float16"), (None, "bfloat16")])
def test_converting_the_weights_converts_the_dtype_of_each_part(tmp_path, dtype, expected):
    given = {"text_config": {"dtype": "bfloat16"}, "vision_config": {"torch_dtype": "bfloat16"}}
    save({"model": torch.nn.Linear(2, 2)}, tmp_path / "c")
    export(tmp_path / "c", tmp_path / "out", config=given, dtype=dtype)
    settings = json.loads((tmp_path / "out/config.json").read_text())
    assert [settings["text_config"]["dtype"], settings["vision_config"]["torch_dtype"]] == [expected] * 2
