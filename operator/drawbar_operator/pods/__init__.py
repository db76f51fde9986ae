"""The Kubernetes objects that a job is made of, as JSON. Pure: `kube` sends them."""

from drawbar_operator.pods.binding import pinned_node
from drawbar_operator.pods.merge import BadTemplate
from drawbar_operator.pods.template import PodSettings, worker_template

__all__ = ["BadTemplate", "PodSettings", "pinned_node", "worker_template"]
