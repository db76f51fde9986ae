"""The operator: pure placement and lifecycle, with Kubernetes and the agents at the edges."""
