"""Takes from a torchrun command line the options that Drawbar sets through the environment."""

from pathlib import PurePosixPath

_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_SWITCHES = {"m", "module", "standalone", "no_python", "run_path", "use_env", "virtual_local_rank"}
_TAKEN = {"nnodes", "node_rank", "nproc_per_node", "master_addr", "master_port", "max_restarts"}


def split_torchrun(command: list[str]) -> tuple[list[str], dict[str, str]] | None:
    """The command without those options, and their values. None if it does not start torchrun."""
    if PurePosixPath(command[0]).name == "torchrun":
        start = 1
    elif starts := [at + 2 for at in (1, 2) if command[at : at + 2] in (["-m", name] for name in _MODULES)]:
        start = starts[0]
    else:
        return None
    kept, words, taken = command[:start], command[start:], {}
    # The first word that is no option is the script, and all after it are the script's own.
    while words and words[0].startswith("-") and words[0] != "--":
        flag, equals, value = words[0].partition("=")
        name = flag.lstrip("-").replace("-", "_")
        is_attached = not flag.startswith("--") and len(name) > 1  # as in -t3
        length = 1 if equals or is_attached or name in _SWITCHES else 2
        if name in _TAKEN or name.startswith("rdzv_"):
            taken[name] = value if equals else "".join(words[1:2])
        else:
            kept += words[:length]
        words = words[length:]
    return kept + words, taken
