#!/bin/sh
# two_machines.sh PYTHON COMMAND...: runs the command beside a Ray head, with a second node that does not see this
# folder. Start it in new user, network, mount and process namespaces. Neither network has a route to the outside.
set -eu
export python="$1" node="$(dirname "$0")/node.py"
shift
export HOME=/dev/shm/home RAY_TMPDIR=/dev/shm RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
export RAY_AUTH_TOKEN="$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')"
boot='ip link set lo up; mount -t tmpfs tmpfs /dev/shm; mkdir $HOME; echo {} > $HOME/ray_bootstrap_config.yaml'

eval "$boot"
ip link add near type veth peer name far
ip address add 10.77.0.1/24 dev near
ip link set near up
"$python" "$node" 10.77.0.1 10.77.0.1:6379 > head.log &
until grep -q ready head.log; do kill -0 $!; sleep 0.2; done

unshare --net --mount --pid --fork --mount-proc sh -euc "$boot"'
    mount -t tmpfs tmpfs "$PWD"
    cd /dev/shm
    echo booted
    until ip address add 10.77.0.2/24 dev far 2> /dev/null; do sleep 0.2; done
    ip link set far up
    "$python" "$node" 10.77.0.2 10.77.0.1:6379' > far.log &
until grep -q booted far.log; do kill -0 $!; sleep 0.2; done
ip link set far netns $!
until grep -q ready far.log; do kill -0 $!; sleep 0.2; done

"$@"
