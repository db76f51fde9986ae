"""A result stops generating where the data taught it to."""

import json

import pytest
import transformers

from drawbar.train.generation import generation_config
from tests.train import chats
from tests.train.chats import TOOL, answer, call, question, result, tokenizer_with
from tests.train.jobs import run_job
from tests.train.support import LLAMA, jsonl, save_pretrained, train_spec, written


@pytest.mark.parametrize(
    ("template", "has", "gets"),
    [
        ("PLAIN", ["\0"], ["<|end|>", "\0"]),
        ("CHANNELS", ["\0"], ["<|end|>", "<|call|>", "\0"]),
        ("OPEN", [], ["<|user|>", "<|tool|>"]),
        ("CHANNELS", ["<|end|>"], ["<|end|>", "<|call|>"]),
        ("CHANNELS", ["<|call|>", "<|stop|>", "<|end|>"], ["<|call|>", "<|stop|>", "<|end|>"]),
        ("LAST_APART", ["<|stop|>"], ["<|stop|>", "<|end|>"]),
        (None, ["<|stop|>"], ["\0", "<|stop|>"]),
    ],
)
def test_stop_tokens_are_added_to_a_model_that_lacks_them(tmp_path, template, has, gets):
    tokenizer = tokenizer_with(template and getattr(chats, template))
    settings = {"eos_token_id": tokenizer.convert_tokens_to_ids(has) or None, "max_new_tokens": 7}
    written(tmp_path / "generation_config.json", json.dumps(settings))
    generation = generation_config(tmp_path, transformers.LlamaConfig(), tokenizer, chat=bool(template))
    assert tokenizer.convert_ids_to_tokens(generation.eos_token_id) == gets
    assert generation.max_new_tokens == 7


def stop_tokens(tokenizer):
    generation = generation_config(None, transformers.LlamaConfig(eos_token_id=None), tokenizer, chat=True)
    return tokenizer.convert_ids_to_tokens(generation.eos_token_id)


def test_the_end_of_earlier_answers_is_no_stop_if_it_also_ends_reasoning():
    ending = "{{ m.content }}{{ '<|stop|>' if loop.last else '<|end|>' }}"
    tokenizer = tokenizer_with(chats.CHANNELS.replace("{{ m.content }}<|end|>", ending))
    assert stop_tokens(tokenizer) == ["<|stop|>", "<|call|>"]


def test_a_stop_token_need_not_be_marked_as_special():
    tokenizer = tokenizer_with("{% for m in messages %}{{ m.role }}: {{ m.content }}<over>{% endfor %}")
    tokenizer.add_tokens(["<over>"])
    assert stop_tokens(tokenizer) == ["<over>"]


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_model_that_is_given_a_template_calls_a_tool_answers_and_stops_after_each(tmp_path, pretrained):
    settings = LLAMA | {"hidden_size": 64}
    start = save_pretrained(tmp_path / "base", settings)
    tokenizer_with(chats.CHANNELS).save_pretrained(tmp_path / "tokenizer")
    messages = [question("Q"), call('{"at":1}'), result("R"), answer("Yes")]
    data = written(tmp_path / "chat.jsonl", jsonl([{"messages": messages, "tools": [TOOL]}]))
    spec = train_spec(
        model={"pretrained": str(start)} if pretrained else {"config": settings},
        data={"files": [str(data)], "format": "Chat", "tokenizer": str(tmp_path / "tokenizer")},
        steps=150,
        sequenceLength=80,
        globalBatch=1,
        optimizer={"learningRate": 0.01},
    )
    assert run_job(1, spec, tmp_path / "job", every_steps=1000).step == 150

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "job/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "job/model")

    def reply(before):
        prompt = tokenizer.apply_chat_template(before, add_generation_prompt=True, return_tensors="pt")
        return tokenizer.decode(
            model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
        )

    assert reply(messages[:1]) == ' to=look<|body|>{"at": 1}<|call|>'
    assert reply([messages[0], call({"at": 1}), messages[2]]) == "<|body|>Yes<|end|>"
