"""Runs the built-in trainer on real ranks, with no agent."""

import contextlib
import dataclasses
import os
import shutil
import signal
from unittest import mock

import safetensors.torch
import torch.distributed as dist

from drawbar import FatalError, link
from drawbar.folder import committed_steps
from drawbar.train.learner import Learner
from drawbar.train.loop import train
from drawbar_api import names, wire
from tests.ranks import run_ranks
from tests.train.support import LLAMA

DROPPING = {"config": LLAMA | {"attention_dropout": 0.1, "tie_word_embeddings": True}}


def one_rank(spec, folder, *, environment=None, die_at=None, forbid=(), **checkpointing):
    """Returns the progress that the agent would report, or the fatal error."""
    settings = wire.Checkpointing(str(folder.parent), folder.name, "default/job", "uid", 0, 2, keep_last=9)
    os.environ[names.CHECKPOINTING_ENV] = wire.encode(dataclasses.replace(settings, **checkpointing)).decode()
    os.environ.update({names.CHECKPOINT_DIR_ENV: str(folder)} | (environment or {}))
    step = Learner.step

    def mortal_step(self, number, batch):
        if die_at and number >= die_at and dist.get_rank() == 1 and committed_steps(folder):
            os.kill(os.getpid(), signal.SIGKILL)
        return step(self, number, batch)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(Learner, "step", mortal_step))
        for name in forbid:
            patches.enter_context(mock.patch(f"drawbar.train.{name}", side_effect=AssertionError(name)))
        try:
            train(spec)
        except FatalError as error:
            return error
    return link.current().state.progress


def _one_rank_with(spec, folder, options):
    return one_rank(spec, folder, **options)


def run_job(world_size, spec, folder, nccl=False, **options):
    return run_ranks(world_size, _one_rank_with, spec, folder, options, nccl=nccl)[0]


def output(folder):
    return safetensors.torch.load((folder / "model/model.safetensors").read_bytes())


def copy_of_step(folder, step, new):
    name = f"step-{step:09d}"
    shutil.copytree(folder / name, new / name)
    return new
