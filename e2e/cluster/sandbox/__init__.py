"""Kubernetes with no Docker and no registry: each node is a set of Linux namespaces."""

from e2e.cluster.sandbox.provider import Sandbox

__all__ = ["Sandbox"]
