"""Jobs in a cluster, for `status`, `logs`, `checkpoint`, `suspend` and `resume`."""
