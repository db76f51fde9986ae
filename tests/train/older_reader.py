"""A script for transformers 4: it publishes models, or prints what it makes of some."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

TEXT = "<|start|>It is  12 o'clock.\n<|end|>"


def publish(folder, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([TEXT], special_tokens=["<|start|>", "<|end|>"], show_progress=False)
    kind = "GPT2TokenizerFast" if config.model_type == "llama" else "PreTrainedTokenizerFast"
    getattr(transformers, kind)(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        **dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|end|>"),
        additional_special_tokens=["<|start|>"],
        chat_template="{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}",
    ).save_pretrained(folder, save_jinja_files=False)


def read(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer(TEXT).input_ids
    return {
        "ids": ids,
        "inputs": sorted(tokenizer(TEXT)),
        "chat": tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False),
        "logits": model(torch.tensor([ids])).logits[0, -1].tolist(),
    }


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.")
    order = json.load(sys.stdin)
    for folder, settings in order.get("publish", {}).items():
        publish(Path(folder), settings)
    print(json.dumps({folder: read(folder) for folder in order.get("read", [])}))
