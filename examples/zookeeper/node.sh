#!/bin/sh
# One of three servers, with short ticks and a JVM that starts quickly.
set -eu
cd "$NMZ_DATA"

case $1 in
init)
    echo "$NMZ_INDEX" >myid
    cat >zoo.cfg <<END
dataDir=$NMZ_DATA
clientPort=2181
tickTime=200
initLimit=15
syncLimit=4
preAllocSize=1024
admin.enableServer=false
server.1=zk1:2888:3888
server.2=zk2:2888:3888
server.3=zk3:2888:3888
END
    ;;
start)
    # Without -UsePerfData, each JVM would leave a file in /tmp when it is killed.
    exec java -Xmx64m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData \
        -Djava.net.preferIPv4Stack=true -Dzookeeper.jmx.log4j.disable=true \
        -Dzookeeper.fastleader.maxNotificationInterval=1000 -Dzookeeper.cnxTimeout=1000 \
        -cp /usr/share/java/zookeeper.jar:/usr/share/java/slf4j-simple.jar \
        org.apache.zookeeper.server.quorum.QuorumPeerMain zoo.cfg
    ;;
esac
