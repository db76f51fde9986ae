"""Small specs, tokenizers and models for the trainer's tests. Nothing here needs a network."""

import errno
import json
from pydoc_data.topics import topics

import pytest
import tokenizers
import torch
import transformers
from torch.distributed.tensor import DTensor

from drawbar import FatalError
from drawbar.train.corpus import load_corpus
from drawbar.train.ranks import Ranks
from drawbar_api.train import Train
from tests.ranks import preload

preload(
    "drawbar.train.loop",
    "drawbar.run",
    "transformers.models.llama.modeling_llama",
    "tests.train.support",
)

# Sizes that three ranks cannot share evenly.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
MIXTRAL = LLAMA | {
    "model_type": "mixtral",
    "intermediate_size": 24,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
}
GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}
# transformers does not name its layers' class.
BIOGPT = LLAMA | {"model_type": "biogpt", "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ALONE = Ranks(0, 1, 1, torch.device("cpu"))
PROSE = topics["specialnames"]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def train_spec(**changes):
    base = {"model": {"config": LLAMA}, "data": {"sample": True}, "steps": 4, "sequenceLength": 16}
    return Train.model_validate(base | {"globalBatch": 4, "validation": {"batches": 2}} | changes)


def corpus_of(*files, tokenizer=None, length=64, **data):
    spec = train_spec(data={"files": [str(path) for path in files], **data})
    return load_corpus(spec.data, length, tokenizer, cache_beside(files[0]))


def cache_beside(path):
    cache = path.parent / ".cache"
    cache.mkdir(exist_ok=True)
    return cache


def no_locks(*_):
    raise OSError(errno.ENOSYS, "not implemented")


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]}


def chat_corpus(folder, rows, **settings):
    return corpus_of(written(folder / "chat.jsonl", jsonl(rows)), format="Chat", **settings)


def whole_weights(model):
    state = model.state_dict()
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in state.items()}


def fatal(reason, function, *args, **keywords):
    """The message of the FatalError that the call must raise."""
    with pytest.raises(FatalError) as caught:
        function(*args, **keywords)
    assert caught.value.reason == reason, caught.value
    return caught.value.message


def save_tokenizer(folder, style="bytelevel", template=CHATML):
    """A real BPE, as GPT-2 has it or as Llama 2 does, with a start token and a space before the text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = []
    if style == "bytelevel":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|start|> $A", special_tokens=[("<|start|>", 0)]
        )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([PROSE], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|start|>", eos_token="<|end|>", chat_template=template
    ).save_pretrained(folder)
    return folder


def save_pretrained(folder, settings, dtype=torch.float32, **saving):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(**settings, vocab_size=400, bos_token_id=0, eos_token_id=1)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder, **saving)
    return save_tokenizer(folder)
