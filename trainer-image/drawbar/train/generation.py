"""The result's settings for generating text, which must stop where the model was taught to."""

from pathlib import Path
from typing import Any

import transformers

from drawbar.train.chat_template import Template


def generation_config(folder: Path | None, config: Any, tokenizer: Any, chat: bool) -> Any:
    """The pretrained model's own, with any stop tokens that it lacks. None if `config` says it all."""
    own = None
    if folder and (folder / "generation_config.json").exists():
        own = transformers.GenerationConfig.from_pretrained(folder)
    generation = own or transformers.GenerationConfig.from_model_config(config)
    eos = generation.eos_token_id
    known = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    taught = tokenizer.convert_tokens_to_ids(_stop_tokens(tokenizer, chat))
    # A model that knows the usual one was made for this template, and its makers chose the rest.
    if not taught or taught[0] in known:
        return own
    generation.eos_token_id = list(dict.fromkeys([*taught, *known]))
    return generation


def _stop_tokens(tokenizer: Any, chat: bool) -> list[str]:
    if chat:
        tokens = [
            Template(tokenizer, with_tools=False).last_token,
            Template(tokenizer, with_tools=True).call_ending,
        ]
    else:
        tokens = [tokenizer.eos_token]
    return [token for token in tokens if token]
