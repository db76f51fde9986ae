"""A small world for the real lifecycle and placement to run in, with every delay and fault drawn from a seed."""
