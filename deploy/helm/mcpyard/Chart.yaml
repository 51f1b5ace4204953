apiVersion: v2
name: mcpyard
description: An event-sourced MCP gateway, with its invokers and a three-node NATS.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
