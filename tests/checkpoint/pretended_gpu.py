import torch

from drawbar.checkpoint import cuda


def pretend_the_cpu_is_a_gpu(patch):
    """Enough to test the choices that are made for a GPU. The caller says how much memory it has."""
    patch(cuda, "main_gpu", lambda _: torch.device("cpu"))
    patch(cuda.Streams, "enter", lambda *_: None)
    patch(cuda, "drain", lambda _: None)
    patch(cuda, "pin", lambda *_: None)
