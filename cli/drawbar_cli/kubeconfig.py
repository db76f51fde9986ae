"""The Python client logs a credential plugin's failure and goes on without it. kubectl stops."""

import logging

from kubernetes.config import kube_config

from drawbar_cli.errors import BadInput
from drawbar_cli.terminal import printable

_OTHER_CREDENTIALS = ("client-certificate", "client-certificate-data", "username")


class StrictLoader(kube_config.KubeConfigLoader):  # type: ignore[misc]
    def _load_from_exec_plugin(self) -> bool:
        # A renewal may fail for an outage, which a watch outlasts. The cluster then judges the old token.
        is_renewal = hasattr(self, "token")
        if "exec" not in self._user or is_renewal or any(key in self._user for key in _OTHER_CREDENTIALS):
            return bool(super()._load_from_exec_plugin())
        causes: list[str] = []

        def hear(record: logging.LogRecord) -> bool:
            causes.append(record.getMessage())
            return False

        logging.root.addFilter(hear)
        try:
            if super()._load_from_exec_plugin():
                return True
        finally:
            logging.root.removeFilter(hear)
        plugin = self._user["exec"]
        causes.append(plugin.safe_get("installHint") or "")
        problem = (
            f"the kubeconfig's credential plugin {plugin.safe_get('command')} failed: {' '.join(causes)}"
        )
        raise BadInput(printable(" ".join(problem.split())))
