#!/bin/bash
# Leaves five descendants, each out of reach of a simpler way to find them, and adds their pids to ./pids.
sleep 300 &
echo $! >>pids
# Its own process group, an orphan, with an empty environment.
(set -m; env -i sleep 300 & echo $! >>pids)
# Its own session, an orphan.
(setsid sh -c 'echo $$ >>pids; exec sleep 300' &)
# Its own session and an empty environment, below a parent that lives.
sh -c 'echo $$ >>pids; setsid env -i sh -c "echo \$\$ >>pids; exec sleep 300" & wait' &
