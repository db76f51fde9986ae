"""The agent: one per pod. It starts, watches and restarts the ranks, with the standard library alone."""
