"""One rank of the built-in trainer."""

import logging
import os
import sys

import pydantic
import torch.distributed as dist
import transformers

from drawbar import FatalError
from drawbar.train.loop import train
from drawbar_api import names
from drawbar_api.train import Train


def main() -> None:
    try:
        spec = Train.model_validate_json(os.environ.get(names.TRAIN_ENV, "{}"))
    except pydantic.ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise FatalError(
            "BadSpec", f"this image cannot read spec.train ({names.TRAIN_ENV}): {problems}"
        ) from None
    log = logging.getLogger("drawbar.train")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    log.propagate = False
    transformers.logging.disable_progress_bar()
    train(spec)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
