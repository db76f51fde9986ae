"""The Python client logs a credential plugin's failure and goes on without it. kubectl stops."""

import errno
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
            super()._load_from_exec_plugin()
        finally:
            logging.root.removeFilter(hear)
        if hasattr(self, "token") or hasattr(self, "key_file"):
            return True
        plugin = self._user["exec"]
        problem = _failure(plugin.safe_get("command"), " ".join(causes), plugin.safe_get("installHint"))
        raise BadInput(printable(" ".join(problem.split())))


def _failure(command: str, cause: str, install_hint: str | None) -> str:
    failed = f"the kubeconfig's credential plugin {command} failed"
    # On a terminal the plugin has spoken for itself, and the client trips over the text that it lacks.
    if "no attribute 'strip'" in cause:
        return failed
    is_absent = cause.startswith(f"[Errno {errno.ENOENT}]")
    return f"{failed}: {cause}" + (f". {install_hint}" if is_absent and install_hint else "")
