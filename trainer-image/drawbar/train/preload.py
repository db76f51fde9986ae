"""Does the trainer's slow imports in the process that ranks are forked from."""

import contextlib
import importlib
import json
from pathlib import Path

_MODULES = [
    "drawbar.train.loop",
    "drawbar.run",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
]


def preload(train_json: str) -> None:
    """Imports only: no tensor work, threads or network, any of which would make a fork unsafe."""
    for name in _MODULES:
        importlib.import_module(name)
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    # A bad model is for the ranks to report.
    with contextlib.suppress(Exception):
        # Looking a class up imports its module.
        MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[_model_type(json.loads(train_json)["model"])]]


def _model_type(model: dict[str, object]) -> str:
    config = model.get("config")
    if not isinstance(config, dict):
        path = Path(str(model["pretrained"]), "config.json")
        # A hub model may not be here yet. Nearly all of the time goes to modules that every model shares.
        config = json.loads(path.read_text()) if path.exists() else {"model_type": "llama"}
    return str(config["model_type"])
