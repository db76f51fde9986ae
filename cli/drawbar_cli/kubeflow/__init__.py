"""Translates Kubeflow PyTorchJobs, for `drawbar convert`."""
