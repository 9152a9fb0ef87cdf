#!/bin/sh
# One of three members. Elections take a third of the default time, so that a short run sees several.
exec etcd --name "$NMZ_NODE" --data-dir "$NMZ_DATA/etcd" --heartbeat-interval 50 --election-timeout 300 \
    --listen-client-urls "http://$NMZ_ADDR:2379" --advertise-client-urls "http://$NMZ_NODE:2379" \
    --listen-peer-urls "http://$NMZ_ADDR:2380" --initial-advertise-peer-urls "http://$NMZ_NODE:2380" \
    --initial-cluster db1=http://db1:2380,db2=http://db2:2380,db3=http://db3:2380
