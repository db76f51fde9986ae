"""The Grafana dashboards that the chart ships."""

import json

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from tools.dashboards import job, overview


def dashboards() -> dict[str, str]:
    """Each dashboard's JSON, by file name."""
    built = [overview.dashboard().build(), job.dashboard().build()]
    return {f"{each.uid}.json": json.dumps(each, cls=JSONEncoder, indent=1) + "\n" for each in built}
