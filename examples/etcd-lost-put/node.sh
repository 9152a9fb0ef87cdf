#!/bin/sh
# A cluster of one. It elects itself at each start, which short timeouts make quick.
exec etcd --name "$NMZ_NODE" --data-dir "$NMZ_DATA/etcd" --heartbeat-interval 20 --election-timeout 100 \
    --listen-client-urls "http://$NMZ_ADDR:2379" --advertise-client-urls "http://$NMZ_NODE:2379"
