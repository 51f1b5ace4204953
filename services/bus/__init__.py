"""All that knows NATS: the two logs, leases, ownership and call frames."""
