//! Each mistake gets one message that names the place and the remedy, and exit status 2.

use crate::support::Lab;

#[track_caller]
fn assert_refused(lab: &Lab, command: &str, words: &[&str]) {
    let mut ended = lab.sh(command).exits(2);
    assert_eq!((ended.out.as_str(), ended.err.matches("error:").count()), ("", 1), "{}", ended.err);
    for word in words {
        ended = ended.says(word);
    }
}

#[test]
fn in_a_scenario() {
    let lab = Lab::new();
    let node = "\n[[node]]\ncommand = 'x'\n";
    let cases: [(String, &[&str]); 15] = [
        ("timout = '1s'".into(), &["nmz.toml", "line 2", "unknown field `timout`", "`timeout`"]),
        ("timeout = 60".into(), &["line 2", "with a unit"]),
        ("timeout = 'soon'".into(), &["line 2", "`soon` is not a duration"]),
        ("faults = ['meteor']".into(), &["line 2", "`pause`, `kill`, `power-loss`"]),
        ("format = 99\nnew_key = 1".into(), &["has format 99", "upgrade"]),
        ("folder = 'gone'".into(), &["`folder`", "gone"]),
        ("dirs = ['gone']".into(), &["cannot use the folder gone"]),
        (format!("{node}name = 'db; rm'"), &["line 5", "cannot be a host name"]),
        (format!("{node}name = 'db'\nready = {{ prot = 1 }}"), &["line 6", "`port`"]),
        (format!("{node}name = 'db'\ncount = 2{node}name = 'db1'"), &["two nodes are called `db1`"]),
        (format!("{node}name = 'db'\ncount = 250"), &["at most 249 nodes"]),
        (format!("{node}name = 'db'\n[[rule]]\nwhen = {{ to = 'db9' }}\ndo = 'nothing'"), &["no node `db9`"]),
        ("faults = ['partition']\n[[rule]]\nwhen = {}\ndo = 'partition'".into(), &["name its processes"]),
        ("[[rule]]\nwhen = { op = 'send' }\ndo = 'drop'".into(), &["rule 1", "add \"drop\" to `faults`"]),
        ("[[rule]]\nwhen = { node = 'db9' }\ndo = 'nothing'".into(), &["rule 1", "; there are: main"]),
    ];
    for (text, words) in cases {
        lab.write("nmz.toml", &format!("workload = 'touch ran'\n{text}"));
        assert_refused(&lab, "nmz run .", words);
    }
    assert!(!lab.path("ran").exists() && !lab.path(".nmz").exists());
}

#[test]
fn on_the_command_line() {
    let lab = Lab::new();
    lab.rules(&["when = { op = 'fsinc' }; do = 'io-error'"]);
    let cases: [(&str, &[&str]); 18] = [
        ("nmz run tmp", &["cannot read tmp/nmz.toml"]),
        ("nmz run /bin/true", &["nmz run -- /bin/true"]),
        ("nmz run --timeout 5 -- true", &["--timeout", "a number and a unit"]),
        ("nmz run --only disk -- true", &["fs, net, proc"]),
        ("nmz run --dir gone -- true", &["cannot use the folder gone"]),
        ("nmz run --dir . -- true", &["cannot be copied"]),
        ("nmz run --fault-rate 0.1 -- true", &["add --faults"]),
        ("nmz run --store rules.toml -- true", &["cannot open the store rules.toml"]),
        ("nmz replay 7", &["no failed run 7"]),
        ("nmz serve --rules rules.toml", &["rules.toml", "line 2", "`fsync`"]),
        ("nmz-fs run --dir gone -- true", &["cannot use the folder gone"]),
        ("nmz-fs mount . tmp", &["would contain itself"]),
        ("nmz-fs run --dir . --delay 9ms..1ms -- true", &["1ms..9ms"]),
        ("nmz-net run --fault-rate 5 -- true", &["from 0 to 1"]),
        ("nmz-net run --policy dumb --delay 1ms -- true", &["leave out --policy dumb"]),
        ("nmz-net --queue 1 --orchestrator gone", &["nmz serve --socket gone"]),
        ("nmz-net --queue 65536", &["0..=65535"]),
        ("nmz-proc attach 2000000000", &["there is no process"]),
    ];
    for (command, words) in cases {
        assert_refused(&lab, command, words);
    }
}

#[test]
fn a_missing_capability_is_found_up_front() {
    let lab = Lab::new();
    let cases = [
        ("sys_admin", "nmz run -- touch ran"),
        ("sys_admin", "nmz-fs run --dir . -- touch ran"),
        ("net_admin", "nmz-net --queue 1"),
        ("sys_admin", "nmz-proc run -- touch ran"),
    ];
    for (capability, command) in cases {
        let name = format!("CAP_{}", capability.to_uppercase());
        assert_refused(&lab, &format!("setpriv --bounding-set -{capability} {command}"), &[&name, "sudo"]);
    }
    assert!(!lab.path("ran").exists());
}

#[test]
fn a_failed_build_stops_the_campaign() {
    let lab = Lab::new();
    lab.write("nmz.toml", "build = 'echo no compiler; exit 9'\nworkload = 'true'");
    assert_refused(&lab, "nmz run .", &["build exited 9", "no compiler"]);
}

#[test]
fn a_scenario_saved_on_windows_means_the_same() {
    let lab = Lab::new();
    lab.sh("mkdir 'мой тест'").succeeds();
    lab.write("мой тест/nmz.toml", "\u{feff}workload = '''\r\nset -e\r\ntouch \\\r\n  ran\r\n'''\r\n");
    lab.sh("nmz run --runs 1 'мой тест'").succeeds();
    assert!(lab.path("мой тест/ran").exists());
}
