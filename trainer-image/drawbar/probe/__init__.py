"""What no standard node label tells: how GPUs are linked, and whether GDS works."""
