"""The built-in trainer behind `spec.train`. Each rank runs `python -m drawbar.train`."""
