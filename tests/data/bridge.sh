#!/bin/sh
# Runs Open vSwitch with the hosts h1 and h2 on the bridge br0: 10.0.0.N and fd00::N, on port N.
# It needs a private network and a private, empty /run. As process 1, it takes the daemons with it.
set -eu

mkdir /run/openvswitch
database=/run/openvswitch/conf.db
ovsdb-tool create $database "$(dirname "$(command -v ovsdb-tool)")/../share/openvswitch/vswitch.ovsschema"
ovsdb-server $database --remote=punix:/run/openvswitch/db.sock --detach --pidfile
ovs-vswitchd --detach --pidfile
# The datapath in user space needs no kernel module.
ovs-vsctl add-br br0 -- set bridge br0 datapath_type=netdev

for n in 1 2; do
    ip netns add h$n
    ip link add port$n up mtu 9000 type veth peer name eth0 mtu 9000 netns h$n
    ip -n h$n address add 10.0.0.$n/24 dev eth0
    ip -n h$n address add fd00::$n/64 dev eth0 nodad
    ip -n h$n link set eth0 up
    # That datapath does not finish checksums.
    ip netns exec h$n ethtool -K eth0 tx off >/dev/null
    ovs-vsctl add-port br0 port$n -- set interface port$n ofport_request=$n
done
echo ready
exec sleep 3600
