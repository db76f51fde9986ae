"""What Prometheus scrapes: every job, and the operator itself."""
