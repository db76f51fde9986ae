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
    if set(taught) <= set(known):
        return own
    generation.eos_token_id = list(dict.fromkeys([*taught, *known]))
    return generation


def _stop_tokens(tokenizer: Any, chat: bool) -> list[str]:
    if not chat:
        return [tokenizer.eos_token] if tokenizer.eos_token else []
    plain, with_tools = Template(tokenizer, with_tools=False), Template(tokenizer, with_tools=True)
    return plain.answer_stops + with_tools.call_endings
