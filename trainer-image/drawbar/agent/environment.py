"""The variables that ranks start with: torchrun's, and Drawbar's own."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from drawbar_api import names, wire


def program_environment(program: wire.Program, inherited: Mapping[str, str]) -> dict[str, str]:
    """What all attempts share. Libraries read some of it as they load, so it is set before the imports."""
    defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if program.ranks > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    # `python -m` would let a tokenize.py in the current folder stand in for the module, and run it.
    train = {} if program.train is None else {names.TRAIN_ENV: program.train, "PYTHONSAFEPATH": "1"}
    return {**defaults, **inherited, **train, "LOCAL_WORLD_SIZE": str(program.ranks)}


def rank_environment(
    attempt: wire.Attempt, ranks: int, local_rank: int, checkpointing: wire.Checkpointing | None
) -> dict[str, str]:
    rank, world_size = attempt.worker * ranks + local_rank, attempt.workers * ranks
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": attempt.worker,
        "ROLE_RANK": rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": world_size,
        "GROUP_WORLD_SIZE": attempt.workers,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": attempt.master_addr,
        "MASTER_PORT": attempt.master_port,
        "TORCHELASTIC_RESTART_COUNT": attempt.number - 1,
        # The budget counts failures in a row, so no attempt is known to be the last.
        "TORCHELASTIC_MAX_RESTARTS": attempt.number,
        "TORCHELASTIC_RUN_ID": checkpointing.job_uid if checkpointing else "none",
        "TORCHELASTIC_USE_AGENT_STORE": False,
        names.ATTEMPT_ENV: attempt.number,
    }
    if checkpointing is not None:
        variables[names.CHECKPOINT_DIR_ENV] = PurePosixPath(checkpointing.root, checkpointing.folder)
    return {name: str(value) for name, value in variables.items()}
