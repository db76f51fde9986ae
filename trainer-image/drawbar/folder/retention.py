"""Which checkpoints to keep."""


def to_prune(steps: list[int], keep_last: int, keep_every_steps: int | None) -> list[int]:
    older = sorted(steps)[: -max(keep_last, 1)]
    return [step for step in older if not (keep_every_steps and step % keep_every_steps == 0)]
