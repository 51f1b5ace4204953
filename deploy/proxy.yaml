# Traefik in front of the gateways that GATEWAYS lists: round robin, with no sticky sessions.
# It never retries, since a request that may have reached a gateway must not be sent twice.
http:
  routers:
    mcpyard:
      rule: PathPrefix(`/`)
      service: gateways
  services:
    gateways:
      loadBalancer:
        serversTransport: gateways
        healthCheck: { path: /readyz, interval: 1s, timeout: 900ms }
        servers:
          # {{ range splitList " " (env "GATEWAYS") }}
          - url: "{{ . }}"
          # {{ end }}
  serversTransports:
    gateways:
      forwardingTimeouts:
        idleConnTimeout: 60s # a gateway closes an idle connection after 75 s
