"""The gateway worker: the HTTP edge of both planes. It keeps nothing that another worker would miss."""
