#!/bin/sh
# Starts one node of the cluster that nats/cluster.conf describes. Arguments go to nats-server.
#
# Needs NATS_SERVER_NAME, NATS_PEERS (the hosts of all nodes, with spaces between) and the four passwords below.
set -eu

for name in NATS_GATEWAY_PASSWORD NATS_INVOKER_PASSWORD NATS_AUDITOR_PASSWORD NATS_ROUTE_PASSWORD; do
  eval "password=\${$name:-}"
  case $password in
    "" | *[!A-Za-z0-9_-]*) # NATS would take an empty one
      echo "$name must be set, to letters, digits, _ and - only. \`openssl rand -hex 32\` makes a good one." >&2
      exit 2
      ;;
  esac
done

routes=
for peer in $NATS_PEERS; do
  routes="$routes${routes:+, }\"nats://route:$NATS_ROUTE_PASSWORD@$peer:6222\""
done
export NATS_ROUTES="[$routes]"

# NATS reads a variable's value as configuration, so without quotes one that begins with a digit is a bad number.
for name in NATS_GATEWAY_PASSWORD NATS_INVOKER_PASSWORD NATS_AUDITOR_PASSWORD NATS_ROUTE_PASSWORD NATS_SERVER_NAME; do
  eval "export $name=\\\"\$$name\\\""
done

exec nats-server "$@"
