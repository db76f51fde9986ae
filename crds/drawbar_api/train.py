"""`spec.train`: the built-in trainer's settings."""

from typing import Annotated, Any, Literal

from pydantic import Field

from drawbar_api.base import Count, Model, Positive, Rule, Text, stays_inside


class ModelSource(Model):
    pretrained: Text | None = None
    """A Hugging Face hub name, or a folder in the pod. Gated models need HF_TOKEN in `env`."""
    revision: Text | None = None
    """The hub branch, tag or commit of `pretrained`."""
    config: dict[str, Any] | None = None
    """A transformers config with its `model_type`, to train from random weights."""

    rules = (
        Rule(
            "set exactly one of pretrained and config",
            "has(self.pretrained) != has(self.config)",
            lambda m: (m.pretrained is None) != (m.config is None),
        ),
        Rule(
            "revision needs pretrained",
            "!has(self.revision) || has(self.pretrained)",
            lambda m: m.revision is None or m.pretrained,
        ),
    )


class Data(Model):
    files: Annotated[list[Text], Field(min_length=1, max_length=1024)] | None = None
    """Paths or glob patterns in the pod: text, JSON Lines or a JSON array (also gzipped), or Parquet."""
    sample: bool = False
    """Train on sample text that the image already holds, in place of `files`."""
    format: Literal["Text", "Chat"] = "Text"
    """Chat reads rows of `messages` or a like form, and takes the loss on the assistant's turns only."""
    text_field: Text = "text"
    """The field that holds the text in JSON and Parquet rows."""
    tokenizer: Text | None = None
    """`bytes`, a hub name or a folder. Default: the pretrained model's, else `bytes`."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share at the end of the corpus that is held out for the validation loss."""

    rules = (
        Rule(
            "set exactly one of files and sample",
            "has(self.files) != self.sample",
            lambda d: (d.files is not None) != d.sample,
        ),
        Rule(
            "format Chat needs files: the sample is plain text",
            "self.format != 'Chat' || !self.sample",
            lambda d: d.format != "Chat" or not d.sample,
        ),
    )


class Optimizer(Model):
    learning_rate: Annotated[float, Field(gt=0)] = 0.0003
    """The peak rate, reached after the warm-up."""
    min_learning_rate: Annotated[float, Field(ge=0)] | None = None
    """Where the cosine decay ends. Default: a tenth of `learningRate`."""
    warmup_steps: Count = 0
    """Steps over which the rate rises linearly to its peak."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    """Applied to matrices, not to biases and norms."""
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = Field(
        default=[0.9, 0.99]
    )
    """AdamW's two decay rates."""
    grad_clip: Annotated[float, Field(ge=0)] = 1.0
    """The largest gradient norm; 0 turns clipping off."""

    rules = (
        Rule(
            "minLearningRate cannot exceed learningRate",
            "!has(self.minLearningRate) || self.minLearningRate <= self.learningRate",
            lambda o: (o.min_learning_rate or 0) <= o.learning_rate,
        ),
    )


class Validation(Model):
    every_steps: Positive = 500
    """Measure the validation loss at each multiple of this step, and at the last step."""
    batches: Positive = 50
    """The most global batches to measure it on. They are spread evenly over the held-out data."""


class Train(Model):
    model: ModelSource
    """The causal language model to train. It cannot change."""
    data: Data
    """What to train on."""
    steps: Positive
    """Optimizer steps in all."""
    sequence_length: Annotated[int, Field(ge=2, le=2**24)] = 1024
    """Tokens per sequence."""
    global_batch: Annotated[int, Field(ge=1, le=2**24)] = 8
    """Sequences per step, whatever the number of ranks."""
    micro_batch: Positive | None = None
    """The most sequences in one forward pass of a rank. Default: the rank's whole share of a step."""
    optimizer: Optimizer = Optimizer()
    """AdamW, with a linear warm-up and a cosine decay."""
    validation: Validation = Validation()
    """How often the loss on the held-out data is measured, and on how much of it."""
    sharding: Literal["Auto", "Replicate", "Full", "Hybrid"] = "Auto"
    """Replicate is DDP, Full is FSDP2, Hybrid shards within a worker. Auto chooses by memory."""
    precision: Literal["fp32", "bf16-mixed"] | None = None
    """Default: bf16-mixed on GPUs that have it, else fp32."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    compile: bool = False
    """Run the model through `torch.compile`."""
    seed: Count = 0
    """Decides the initial weights and the order of the data."""
    output: Text = "model"
    """The Hugging Face folder written at the end, beside the checkpoints."""

    rules = (stays_inside("output"),)
