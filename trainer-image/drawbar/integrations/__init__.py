"""Callbacks that run a framework's own training loop inside a `drawbar.Run`."""
