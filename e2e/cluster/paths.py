"""What a running cluster keeps in the checkout."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CHART = CHECKOUT / "helm/drawbar"
LOGS = CHECKOUT / ".e2e-logs"

STATE = CHECKOUT / ".cluster"
KUBECONFIG = STATE / "kubeconfig"
BIN = STATE / "bin"
VOLUME = STATE / "volume"

# Where every node sees VOLUME.
VOLUME_ON_NODES = "/var/drawbar-volume"
