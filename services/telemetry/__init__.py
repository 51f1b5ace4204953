"""What operators see of the workers: counts of calls, Prometheus metrics, log lines and spans."""
