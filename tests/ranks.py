"""Runs a function on several ranks, forked from a server that has already imported torch."""

import datetime
import faulthandler
import multiprocessing
import os
import pickle
import random
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

_PRELOAD = [
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "pytest",
]
_context = multiprocessing.get_context("forkserver")


def preload(*modules):
    """Has the server import these too. It counts only before the first ranks start, so call it at import."""
    _PRELOAD.extend(module for module in modules if module not in _PRELOAD)


def start_process(function, *args):
    """One forked process with no process group, already started. The caller joins it."""
    # The server must stay single-threaded, or a fork of it can hang.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _context.set_forkserver_preload(_PRELOAD)
    process = _context.Process(target=function, args=args)
    process.start()
    return process


def sharing_one_gpu(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk by sockets."""
    return {
        "LOCAL_RANK": "0",
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def run_ranks(world_size, function, *args, timeout=180, nccl=False):
    """Calls `function(*args)` on each rank of a new gloo group and returns the results in rank order.

    `function` must be importable, and the arguments and results picklable. Each rank has RANK, LOCAL_RANK,
    WORLD_SIZE and LOCAL_WORLD_SIZE set. If a rank raises, dies or outlasts the timeout, all are killed and
    AssertionError carries the tracebacks. With `nccl`, the group also carries tensors of the first GPU.
    """
    with tempfile.TemporaryDirectory(prefix="ranks-") as scratch:
        folder = Path(scratch)
        # Plain pickle copies tensors. multiprocessing's would share their memory between the ranks.
        call = pickle.dumps((function, args))
        processes = [
            start_process(_rank_main, folder, rank, world_size, dict(os.environ), call, timeout, nccl)
            for rank in range(world_size)
        ]
        try:
            problem = _watch(processes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
        if problem:
            logs = sorted(folder.glob("*.log"), key=lambda log: log.stat().st_mtime_ns)
            details = [f"--- rank {log.stem} ---\n{text}" for log in logs if (text := log.read_text())]
            raise AssertionError("\n".join([problem, *details]))
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world_size)]


def _watch(processes, timeout):
    deadline = time.monotonic() + timeout
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        ended = wait(list(running), max(0, deadline - time.monotonic()))
        if not ended:
            return f"ranks {sorted(running.values())} were still running after {timeout} s"
        for sentinel in ended:
            rank = running.pop(sentinel)
            processes[rank].join()
            if processes[rank].exitcode:
                return f"rank {rank} ended with exit code {processes[rank].exitcode}"
    return None


def _rank_main(folder, rank, world_size, environment, call, timeout, nccl):
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    if nccl:
        os.environ.update(sharing_one_gpu(rank))
    torch.set_num_threads(1)
    # Forks share the server's random state; real ranks do not.
    torch.seed()
    random.seed()
    with (folder / f"{rank}.log").open("w") as log:
        faulthandler.enable(log)
        faulthandler.dump_traceback_later(timeout * 0.9, file=log)
        try:
            function, args = pickle.loads(call)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if nccl else "gloo",
                init_method=f"file://{folder}/store",
                rank=rank,
                world_size=world_size,
                timeout=datetime.timedelta(seconds=timeout),
            )
            (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        except BaseException:
            traceback.print_exc(file=log)
            log.flush()
            os._exit(1)
        # A rank that left early would reset its peers' connections.
        while len(list(folder.glob("*.result"))) < world_size:
            time.sleep(0.005)
    os._exit(0)
