"""Tells whose pod a pod is."""

from collections.abc import Mapping
from typing import Any

from drawbar_api.names import GROUP, KIND


def owning_job(metadata: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The reference to the TrainingJob among an object's owners."""
    for owner in metadata.get("ownerReferences") or ():
        if owner.get("kind") == KIND and owner.get("apiVersion", "").startswith(f"{GROUP}/"):
            reference: Mapping[str, Any] = owner
            return reference
    return None
