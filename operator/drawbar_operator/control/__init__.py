"""The loops that join the pure decisions to Kubernetes and the agents, while this operator leads."""
