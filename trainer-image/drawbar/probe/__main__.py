"""The DaemonSet's program: looks at its node at intervals and publishes the labels."""

import argparse
import logging
import signal
import sys
import time
from pathlib import Path

from drawbar.checkpoint.gds import prove_gds
from drawbar.probe.machine import Machine, labels
from drawbar.probe.nvml import survey
from drawbar.probe.publish import SERVICE_ACCOUNT, api_server, publish

_RETRY_SECONDS = 15
# The driver keeps a little of an idle GPU's memory for itself.
_IDLE_MEMORY_SHARE = 0.05

log = logging.getLogger("drawbar.probe")


def gds_works(machine: Machine, directory: Path | None, earlier: bool | None) -> bool | None:
    """None if it cannot be told now. A trial takes memory on the first GPU, so it never runs beside a job."""
    if not machine.gpus:
        return False
    if directory is None:
        return None
    first = machine.gpus[min(machine.gpus)]
    if earlier or first.memory_used > _IDLE_MEMORY_SHARE * first.memory:
        return earlier
    proof = prove_gds(directory)
    if not proof.proven:
        log.info("GDS does not work in %s: %s", directory, proof.cause)
    return proof.proven


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m drawbar.probe", description=__doc__)
    parser.add_argument("--node", required=True)
    parser.add_argument("--interval", type=float, default=600, help="seconds")
    parser.add_argument("--gds-dir", type=Path, help="a folder on the storage to try GDS in")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    gds, published = None, None
    while True:
        machine = survey()
        gds = gds_works(machine, options.gds_dir, gds)
        found = labels(machine, gds)
        try:
            # Every time, so that labels come back if the node is registered anew.
            publish(api_server(), SERVICE_ACCOUNT, options.node, found)
        except OSError as error:
            log.error("cannot label %s: %s", options.node, error)
            time.sleep(_RETRY_SECONDS)
            continue
        if found != published:
            log.info("; ".join([f"labelled {options.node} with {found}", *machine.problems]))
            published = found
        time.sleep(options.interval)


if __name__ == "__main__":
    main()
