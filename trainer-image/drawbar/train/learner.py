"""The arithmetic of training: one optimizer step, and the loss on held-out data."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from drawbar import alive
from drawbar.train.batches import Batch, Pass
from drawbar.train.config import blaming_its_forward_pass, blaming_the_model
from drawbar.train.loss import summed_loss
from drawbar.train.parallel import accumulating, distribute
from drawbar.train.ranks import Ranks
from drawbar.train.schedule import draw, learning_rate
from drawbar.train.sharding import choose_sharding
from drawbar.train.skeleton import blocks
from drawbar_api.train import Train

log = logging.getLogger(__name__)


class Learner:
    def __init__(self, model: nn.Module, spec: Train, ranks: Ranks, bf16: bool) -> None:
        self.model, self._spec, self._ranks = model, spec, ranks
        # FSDP2 casts the weights itself, as it gathers them.
        self._autocast = bf16 and not isinstance(model, FSDPModule)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        matrices = [parameter for parameter in self._parameters if parameter.ndim > 1]
        others = [parameter for parameter in self._parameters if parameter.ndim <= 1]
        self.optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others}], fused=True)

    def step(self, step: int, batch: Batch) -> torch.Tensor:
        """Returns the mean loss per token of the global batch, the same on every rank."""
        self._begin(step)
        loss = torch.zeros((), device=self._ranks.device)
        for index, part in enumerate(batch.passes, 1):
            with accumulating(self.model, more_to_come=index < len(batch.passes)):
                summed, balancing = self._losses(part)
                # Gradients are averaged over the ranks, and a sum over tokens is wanted.
                ((summed + balancing) * (self._ranks.world_size / batch.global_counted)).backward()
            loss += summed.detach()
            alive()
        norm = self._clip()
        self.optimizer.step()
        self.optimizer.zero_grad()
        # A gradient that is not finite has just spoiled the weights. Through the loss, that stops the job.
        return self._ranks.sum(loss) / batch.global_counted + 0 * norm

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> float | None:
        """None when nothing is held out."""
        total, counted = torch.zeros((), dtype=torch.float64, device=self._ranks.device), 0
        self.model.eval()
        for batch in batches:
            counted += batch.global_counted
            for part in batch.passes:
                total += self._losses(part)[0]
                alive()
        self.model.train()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # the outermost weights stay gathered until a backward pass
        return self._ranks.sum(total).item() / counted if counted else None

    def _begin(self, step: int) -> None:
        """Set at every step, so that the spec wins over whatever a checkpoint restored."""
        settings = self._spec.optimizer
        rate = learning_rate(step, self._spec.steps, settings)
        for group, decay in zip(self.optimizer.param_groups, (settings.weight_decay, 0.0), strict=True):
            group.update(lr=rate, betas=tuple(settings.betas), weight_decay=decay)
        seed, device = draw(self._spec.seed, "dropout", step, self._ranks.rank), self._ranks.device
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        generator.manual_seed(seed)

    def _losses(self, part: Pass) -> tuple[torch.Tensor, Any]:
        """Summed over the tokens: the cross entropy, and the balancing loss of a mixture of experts."""
        device = self._ranks.device
        inputs, targets = (tensor.to(device, non_blocking=True) for tensor in (part.inputs, part.targets))
        recompute = self._spec.activation_checkpointing
        # Its cache would hold every block's weights in bf16, which recomputing is meant to free.
        casting = torch.autocast(device.type, torch.bfloat16, self._autocast, cache_enabled=not recompute)
        with blaming_its_forward_pass(), casting:
            output = self.model(input_ids=inputs, use_cache=False, return_dict=True)
        summed = summed_loss(output.logits, targets, recompute)
        if (balancing := getattr(output, "aux_loss", None)) is None:
            return summed, 0
        config: Any = getattr(self.model, "module", self.model).config
        return summed, balancing * getattr(config, "router_aux_loss_coef", 0) * part.counted

    def _clip(self) -> torch.Tensor:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if limit := self._spec.optimizer.grad_clip:
            nn.utils.clip_grads_with_norm_(self._parameters, limit, norm)
        return norm


def build_learner(model: Any, spec: Train, ranks: Ranks) -> Learner:
    """Turns a skeleton into a model that is ready to train, but for the values of its weights."""
    shapes = [parameter.shape for parameter in model.parameters()]
    parameters = sum(shape.numel() for shape in shapes)
    on_gpu = ranks.device.type == "cuda"
    memory, has_bf16 = ranks.least(ranks.memory(), int(on_gpu and torch.cuda.is_bf16_supported(False)))
    sharding = choose_sharding(spec.sharding, parameters, memory, ranks.world_size, ranks.worker_size, shapes)
    precision = spec.precision or ("bf16-mixed" if has_bf16 else "fp32")
    message = "%s with %s parameters, on %d %s ranks: sharding %s, %s"
    log.info(
        message,
        model.config.model_type,
        f"{parameters:,}",
        ranks.world_size,
        ranks.device.type,
        sharding,
        precision,
    )
    if spec.activation_checkpointing:
        with blaming_the_model():
            # transformers renamed it within version 5.
            (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    # Block by block: equal blocks share one compilation, and the weights keep their names.
    for unit in (blocks(model) or [model]) if spec.compile else ():
        unit.compile()
    bf16 = precision == "bf16-mixed"
    return Learner(distribute(model, sharding, ranks, bf16), spec, ranks, bf16)
