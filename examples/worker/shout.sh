#!/bin/sh
# Publishes each message in capitals:
#   warren worker whispers --publish shouts -- examples/worker/shout.sh
set -eu
echo "attempt $WARREN_ATTEMPT of message ${WARREN_MESSAGE_ID:-with no id}" >/dev/stderr
tr '[:lower:]' '[:upper:]' </dev/stdin
