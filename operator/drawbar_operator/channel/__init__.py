"""The channel to the agents. It knows nothing of Kubernetes, so `drawbar run` serves it too."""
