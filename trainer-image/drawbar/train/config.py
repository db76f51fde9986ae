"""The transformers config of a job's model, checked against the data before anything is built."""

import contextlib
import copy
import difflib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from drawbar import FatalError
from drawbar.train.corpus import Corpus
from drawbar.train.faults import is_the_machines

log = logging.getLogger(__name__)

_SHAPE_ERROR = re.compile(
    "must match the size|is invalid for input of size|cannot be multiplied|strides should be multiple"
)
_DTYPE_ERROR = re.compile("(same dtype|expected scalar type).*BFloat16")


def bad_model(problem: object) -> FatalError:
    return FatalError("BadModel", f"train.model: {' '.join(str(problem).split())}")


@contextlib.contextmanager
def blaming_the_model() -> Iterator[None]:
    """transformers refuses a model with errors of many kinds. Only the system's own are worth a retry."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FatalError) or is_the_machines(error):
            raise
        raise bad_model(f"{type(error).__name__}: {error}") from error


@contextlib.contextmanager
def blaming_its_forward_pass() -> Iterator[None]:
    """Some sizes and dtypes that do not fit show only in a forward pass, where a peer may fail too."""
    try:
        yield
    except RuntimeError as error:
        if _SHAPE_ERROR.search(str(error)):
            raise bad_model(f"its sizes do not fit together: {error}") from error
        if _DTYPE_ERROR.search(str(error)):
            raise bad_model(f"it cannot run in bf16 ({error}): set train.precision to fp32") from error
        raise


def new_config(settings: dict[str, Any], corpus: Corpus) -> Any:
    """The vocabulary and the special tokens are the tokenizer's, unless the settings name them."""
    settings = copy.deepcopy(settings)
    model_type = settings.pop("model_type", None)
    if not isinstance(model_type, str) or model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = _suggestion(str(model_type), list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
        raise bad_model(f"config.model_type must name a causal language model, not {model_type!r}{hint}")
    with blaming_the_model():
        defaults = {"vocab_size": corpus.vocabulary, **corpus.special_tokens}
        config = AutoConfig.for_model(model_type, **defaults | settings)
        known = [*AutoConfig.for_model(model_type).to_dict(), *defaults]
    # transformers keeps any key, so a misspelt size would quietly leave its default of billions of weights.
    for key in sorted(settings.keys() & vars(config).keys() - set(known)):
        if hint := _suggestion(key, known):
            raise bad_model(f"config.{key} is not a setting of {model_type}{hint}")
        log.warning("train.model.config.%s is not among the settings that %s declares", key, model_type)
    return config


def pretrained_config(folder: Path) -> Any:
    if not (folder / "config.json").exists():
        raise bad_model(f"{folder} has no config.json")
    with blaming_the_model():
        return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def check_config(config: Any, corpus: Corpus, sequence_length: int) -> None:
    text = config.get_text_config()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise bad_model(f"{config.model_type} is not a causal language model")
    if _sees_ahead(config):
        raise bad_model(
            f"{config.model_type} is not a causal language model as configured: "
            "it sees the tokens that it is to predict"
        )
    if getattr(config, "quantization_config", None):
        raise bad_model("its weights are quantized, and cannot be trained: use the unquantized model")
    # Some tokenizers list a few tokens that their model has no row for. That matters only if they occur.
    if corpus.largest_token >= text.vocab_size:
        raise bad_model(f"vocab_size is {text.vocab_size}, but the tokenizer has {corpus.vocabulary} tokens")
    heads, groups = (getattr(text, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(groups, int) and groups and heads % groups:
        raise bad_model(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({groups})")
    positions = getattr(text, "max_position_embeddings", None) or 0
    if 0 < positions < sequence_length:
        raise bad_model(f"it has {positions} positions, fewer than train.sequenceLength ({sequence_length})")


def _sees_ahead(config: Any) -> bool:
    """Such a model trains without an error, to a loss near 0, and learns nothing."""
    kind, text = config.model_type, config.get_text_config()
    if kind == "xlm":
        return not text.causal
    encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind == "bert-generation"
    return (
        (encoder and not getattr(text, "is_decoder", False))
        or kind == "cpmant"
        or (kind == "xlnet" and text.attn_type == "bi")
        or getattr(text, "is_causal", True) is False
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
    )


def _suggestion(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.85)
    return f"; did you mean {close[0]}?" if close else ""
