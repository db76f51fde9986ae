"""Nodes and jobs in, a place or a reason for each job out. Nothing here does I/O or reads a clock."""

from drawbar_operator.placement.decisions import Decision, Demand, Grant, Preempted, Slot, Wait
from drawbar_operator.placement.nodes import DEFAULT_LEVELS, LEVELS, Node, read_node
from drawbar_operator.placement.queue import schedule
from drawbar_operator.placement.request import Request, read_request
from drawbar_operator.placement.summary import Summary, shares_nvlink_domain, summarize
from drawbar_operator.placement.usage import Usage, read_pod

__all__ = [
    "DEFAULT_LEVELS",
    "LEVELS",
    "Decision",
    "Demand",
    "Grant",
    "Node",
    "Preempted",
    "Request",
    "Slot",
    "Summary",
    "Usage",
    "Wait",
    "read_node",
    "read_pod",
    "read_request",
    "schedule",
    "shares_nvlink_domain",
    "summarize",
]
