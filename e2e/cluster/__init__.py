"""Real Kubernetes for tests, benchmarks and the demo. See docs/testing.md."""

from e2e.cluster.api import ApiError
from e2e.cluster.cluster import Cluster
from e2e.cluster.lifetime import running_cluster
from e2e.cluster.shell import ClusterError, Unavailable, wait_for

__all__ = ["ApiError", "Cluster", "ClusterError", "Unavailable", "running_cluster", "wait_for"]
