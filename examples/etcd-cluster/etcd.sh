# shellcheck shell=sh
# A request may time out while nmz holds something. That is no bug, so it is tried again; every
# request here is safe to repeat. A cluster that never answers runs into the scenario's timeout.
ask() {
    endpoint=$1:2379
    shift
    until ETCDCTL_API=3 etcdctl --endpoints "$endpoint" "$@"; do
        sleep 0.1
    done
}
