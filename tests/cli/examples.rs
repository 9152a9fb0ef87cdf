//! The cluster examples, with real servers. `scripts/bench cluster` gives them many more runs.

use crate::support::{Ended, Lab};

/// The servers' own timeouts are short, so several clusters at once would only test the machine.
static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

fn run(options: &str, example: &str) -> Ended {
    let _turn = ONE_AT_A_TIME.lock();
    Lab::new().sh(&format!("nmz run --seed 1 {options} $EXAMPLES/{example}"))
}

#[test]
fn a_partition_makes_redis_sentinel_lose_writes() {
    run("--runs 10 -j 1", "redis-sentinel").exits(1).says("acknowledged adds").says("cut redis");
}

#[test]
fn a_partition_makes_etcd_serve_a_stale_serializable_read() {
    run("--runs 10 -j 1", "etcd-registers/serializable.toml").exits(1).says("is not linearizable");
}

#[test]
fn etcd_stays_linearizable_under_each_fault() {
    run("--runs 5 -j 2 --strategy outage", "etcd-registers/linearizable.toml")
        .succeeds()
        .says("partitioned 1, paused 1, crashed 2");
}

#[test]
fn etcd_stays_linearizable_under_scripted_chaos() {
    run("--runs 2", "etcd-registers/chaos.toml").succeeds().says("crashed 1");
}

#[test]
fn zookeeper_and_jetstream_lose_no_write_to_a_partition() {
    for example in ["zookeeper", "nats-jetstream"] {
        run("--runs 2", example).succeeds().says("partitioned 1");
    }
}

#[test]
fn zookeeper_elects_a_leader_with_its_election_methods_held() {
    let ended =
        run("--runs 2 --strategy functions", "zookeeper/election.toml").succeeds().says("function events");
    assert!(!ended.out.contains("never fired"), "{}", ended.out);
}
