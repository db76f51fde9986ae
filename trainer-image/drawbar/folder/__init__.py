"""A job's folder on the checkpoint volume: who may write to it, and which checkpoints it holds.

Only rank 0 changes it. Standard library only. `docs/job-folder.md` describes the protocol.
"""

from drawbar.folder.claiming import claim
from drawbar.folder.layout import committed_steps, step_name
from drawbar.folder.owner import Owner
from drawbar.folder.staging import Staging

__all__ = ["Owner", "Staging", "claim", "committed_steps", "step_name"]
