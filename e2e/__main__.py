"""`python -m e2e prepare|up|down|demo|chaos|nfs`: what the Makefile's cluster targets run."""

import argparse
import os
import signal
import sys

from e2e.cluster import ClusterError, Unavailable, images, lifetime, paths
from e2e.cluster.shell import say


def up() -> int:
    lifetime.up(lifetime.choose_provider())
    say(f'The cluster is up. To use it:\n  export KUBECONFIG="{paths.KUBECONFIG}" PATH="{paths.BIN}:$PATH"')
    return 0


def prepare() -> int:
    try:
        builder = lifetime.choose_provider().builder()
    except Unavailable:
        return 0  # the suite says why
    for recipe in (images.OPERATOR, images.TRAINER):
        images.build(builder, recipe)
    return 0


def down() -> int:
    try:
        provider = lifetime.choose_provider()
    except Unavailable as error:
        say(f"Nothing was taken down: {error}")
        return 1 if paths.STATE.exists() else 0
    lifetime.down(provider)
    say("The cluster is down.")
    return 0


def demo() -> int:
    from e2e.demo import main

    return main()


def chaos(faults: int, seed: int | None) -> int:
    from e2e.chaos import main

    return main(faults, seed)


def nfs(only: str) -> int:
    from e2e.nfs.machine import run_in_guest

    tests = ["tests/nfs", "-k", only, "-v", "--color=no", "--durations=5"]
    try:
        return run_in_guest([sys.executable, "-m", "pytest", *tests])
    except Unavailable as error:
        say(f"The tests on NFS did not run: {error}")
        return 1 if os.environ.get("CI") else 0


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m e2e", description="The test cluster: see docs/testing.md."
    )
    commands = parser.add_subparsers(required=True)
    for command in (prepare, up, down, demo, chaos, nfs):
        commands.add_parser(command.__name__).set_defaults(command=command)
    commands.choices["chaos"].add_argument("--faults", type=int, default=100)
    commands.choices["chaos"].add_argument("--seed", type=int)
    commands.choices["nfs"].add_argument("--only", default="", help="the tests to run, as for pytest -k")
    options = vars(parser.parse_args())
    # So that a demo which is told to end still takes its cluster down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return options.pop("command")(**options)
    except (ClusterError, TimeoutError) as error:
        say("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
