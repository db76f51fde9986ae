"""An emulated machine with Linux's own NFS server and clients, for the tests in `tests/nfs`."""
