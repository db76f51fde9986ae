"""Valid jobs, as the operator gets them."""

from drawbar_api.job import parse_job
from tests.api.bad_jobs import manifest

UID = "0a1b2c3d-0000-4000-8000-000000000000"
CLAIM = {"claimName": "checkpoints"}


def patched(value, patch):
    """By a JSON merge patch, as `kubectl patch` edits."""
    if not isinstance(patch, dict):
        return patch
    value = value if isinstance(value, dict) else {}
    merged = value | {key: patched(value.get(key), item) for key, item in patch.items()}
    return {key: item for key, item in merged.items() if item is not None}


def job(name="job", **spec):
    return parse_job(patched(manifest(name, **spec), {"metadata": {"uid": UID}}))
