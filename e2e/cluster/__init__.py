"""Real Kubernetes for tests, benchmarks and the demo. See docs/testing.md."""
