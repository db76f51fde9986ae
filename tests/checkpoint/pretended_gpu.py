import torch

from drawbar.checkpoint import cuda, gds


def pretend_the_cpu_is_a_gpu(patch):
    """Enough to test the choices that are made for a GPU. The caller says how much memory it has."""
    patch(cuda, "main_gpu", lambda _: torch.device("cpu"))
    patch(cuda.Streams, "enter", lambda *_: None)
    patch(cuda, "drain", lambda _: None)
    patch(cuda, "pin", lambda *_: None)


def pretend_posix_mode_is_gds(patch):
    """On a pretended GPU, where every trial of GDS succeeds."""
    real_file = gds.kvikio_file
    pretend_the_cpu_is_a_gpu(patch)
    patch(gds, "kvikio_file", lambda path, writing, gds: real_file(path, writing=writing, gds=False))
    patch(cuda, "try_writing", lambda *_: None)
    patch(cuda, "try_reading", lambda *_: None)
