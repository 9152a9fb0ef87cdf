//! Namazu's commands and workspaces.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Lab, eventually};

const ALL_SCRIPTS: &str = "init = 'say init'\nrun = 'run'\nvalidate = 'say validate'\nclean = 'say clean'";
/// Leaves an inspector and its mount behind.
const MOUNT: &str = "mkdir -p d m; nmz inspectors fs -orchestrator-url http://localhost:10080/api/v3 \
                     -original-dir d -mount-point m & until mountpoint -q m; do sleep 0.01; done";

/// Makes the workspace `w`. `say NAME` notes that it ran, and fails if the file `fail-NAME` exists.
fn workspace(config: &str, run: &str) -> Lab {
    let lab = Lab::new();
    lab.write("config.toml", &format!("{ALL_SCRIPTS}\n{config}"));
    lab.write(
        "materials/say",
        "#!/bin/sh\necho \"$1 $NMZ_MATERIALS_DIR ${NMZ_WORKING_DIR-none}\" >>said\n[ ! -e fail-$1 ]",
    );
    lab.write("materials/run", &format!("#!/bin/sh\n{run}"));
    assert_eq!(lab.sh("chmod +x materials/* && nmz init config.toml materials w").succeeds().out, "ok\n");
    lab
}

fn json(lab: &Lab, name: &str) -> Value {
    serde_json::from_str(&lab.read(name)).unwrap()
}

#[test]
fn the_example_runs_and_its_tools_read_it() {
    let lab = Lab::new();
    let example = "$EXAMPLES/namazu-workspace";
    lab.sh(&format!("nmz init -force {example}/config.toml {example}/materials 'my w' && nmz run 'my w'"))
        .succeeds();
    // With this interval the first worker is always too slow.
    lab.sh("sed -i 's/[0-9]*ms/250ms/' 'my w/config.toml' && nmz run 'my w'")
        .succeeds()
        .says("validation failed");
    lab.sh("nmz tools summary 'my w'").succeeds().says("00000001 caused failure\n");
    assert!(lab.read("my w/00000001/nmz.log").contains("validation failed"));
    let result = lab.read("my w/00000001/result.json");
    assert!(result.starts_with("{\n\t\"metadata\": {},\n\t\"required_time\": "), "{result}");

    let [action, event] =
        ["action", "event"].map(|kind| json(&lab, &format!("my w/00000001/actions/0.{kind}.json")));
    assert_eq!((&action["class"], &action["event_uuid"]), (&json!("EventAcceptanceAction"), &event["uuid"]));
    assert_eq!(event["option"], json!({ "op": "post-read", "path": "counter" }));
    let dump = lab.sh("nmz tools dump-trace -trace-path 'my w/00000001/history'").succeeds().out;
    let time = r"\w{3} [ \d]\d \d\d:\d\d:\d\d\.\d{6}";
    let first = format!(
        "^0: EventAcceptanceAction\\[disk@{time}] for FilesystemEvent\\[disk@{time}]\n - Event option:\n -- op: \"post-read\"\n"
    );
    assert!(regex::Regex::new(&first).unwrap().is_match(&dump) && !dump.contains("write"), "{dump}");
}

#[test]
fn scripts_have_namazus_order_environment_and_statuses() {
    let lab = workspace("notCleanIfValidationFail = 'true'", "exec \"$NMZ_MATERIALS_DIR\"/say run");
    assert_eq!(lab.read("said"), "init w/materials none\n");
    let [original, linked] =
        ["materials/run", "w/materials/run"].map(|name| lab.path(name).metadata().unwrap().ino());
    assert_eq!(original, linked);
    let cases = [
        ("nothing", 0, true, "run validate clean"),
        ("validate", 0, false, "run validate"),
        ("run", 1, false, "run"),
        ("clean", 1, true, "run validate clean"),
    ];
    for (number, (failing, code, successful, scripts)) in cases.into_iter().enumerate() {
        lab.sh(&format!("rm -f said fail-*; touch fail-{failing}; nmz run w")).exits(code);
        let said = scripts.split(' ').map(|script| format!("{script} w/materials w/0000000{number}\n"));
        assert_eq!(lab.read("said"), said.collect::<String>());
        assert_eq!(json(&lab, &format!("w/0000000{number}/result.json"))["successful"], successful);
    }
    assert!(fs::read(lab.path("w/SearchModeInfo")).unwrap().ends_with(b"\x05\xff\x82\x01\x08\0"));
    lab.sh("nmz run --runs 2 w").exits(2).says("takes no options");
    lab.sh("nmz run .").exits(1).says("`nmz init` makes one");
}

#[test]
fn a_run_that_fails_or_is_killed_keeps_its_record_and_leaves_nothing() {
    let config = "restPort = 10080\n[explorePolicyParam]\nfaultActionProbability = 1";
    let lab = workspace(
        config,
        &format!("{MOUNT}; echo >m/f; mkdir m/x; echo waiting; [ -e linger ] && sleep 100"),
    );
    lab.sh("nmz run w; echo status $?; ! mountpoint m")
        .succeeds()
        .says("Input/output error")
        .says("status 1");
    lab.write("linger", "");
    // This returns once no process has its output open.
    lab.start("nmz run w").once_it_says("waiting").stop(Signal::SIGKILL).says("interrupted");
    lab.sh("! mountpoint m && test -e d/f").succeeds();
    for run in ["00000000", "00000001"] {
        assert_eq!(json(&lab, &format!("w/{run}/actions/0.action.json"))["class"], "FilesystemFaultAction");
    }
    lab.sh("nmz tools summary w").says("00000000 caused failure\nfailed to open history 00000001, ");
}

#[test]
fn shell_actions_repeat_and_threads_are_rescheduled() {
    let config = "restPort = 10080\n[explorePolicyParam]\nshellActionInterval = '10ms'\n\
                  shellActionCommand = 'echo $NMZ_WORKING_DIR >>ticks; exit 3'";
    let run = "nmz inspectors proc -orchestrator-url=http://localhost:10080/api/v3 -watch-interval 20ms \
               -cmd 'timeout 30 sh target' -stdout out";
    let lab = workspace(config, run);
    lab.write(
        "target",
        "until chrt -p $$ | grep BATCH >&2 && [ $(wc -l <ticks) -gt 1 ]; do sleep 0.01; done; exit 7",
    );
    lab.sh("nmz run w").succeeds().says("the shell action exited 3");
    assert!(
        lab.read("out").contains("SCHED_BATCH") && lab.read("ticks").starts_with("w/00000000\nw/00000000\n")
    );
    lab.sh("nmz tools dump-trace -trace-path w/00000000/history")
        .says("ShellAction[_namazu_shell_action_entity@")
        .says(" -- comments: map[string]interface {}{\"comment\":\"injected by the random explorer\"}")
        .says("] for ProcSetEvent[_namazu_proc_inspector@");
}

#[test]
fn init_destroys_nothing_but_a_workspace() {
    let lab = workspace("", "");
    lab.write("bad.toml", "restPort = 'x'");
    lab.sh("nmz run w && mkdir w/00000000/m && cp -r materials twin && mkdir project && cp -r config.toml materials project").succeeds();
    for (line, cause) in [
        ("nmz init config.toml materials w", "not empty"),
        ("nmz init -force=false config.toml materials w", "not empty"),
        ("nmz init -force bad.toml materials w", "restPort"),
        ("nmz init -force config.toml missing w", "cannot use missing"),
        ("nmz init -force config.toml materials project", "no workspace"),
        ("nmz init -force config.toml materials materials/w", "inside its materials"),
        ("nmz init -force w/config.toml materials w", "it holds"),
        ("nmz init -force config.toml w/materials w", "it holds"),
        ("mount --bind twin w/00000000/m && nmz init -force config.toml materials w", "is mounted on"),
        ("umount w/00000000/m && touch w/notes && nmz init -force config.toml materials w", "`notes`"),
    ] {
        lab.sh(line).exits(1).says(cause);
    }
    lab.sh("cat twin/run project/config.toml w/00000000/result.json && rm w/notes && ! test -e materials/w")
        .succeeds();
    lab.sh("ln -s run materials/near && ln -s ../bad.toml materials/far && ln -s ../twin w/00000001")
        .succeeds();
    lab.sh("nmz init --force config.toml materials w && cat w/materials/near w/materials/far twin/run")
        .succeeds();
    assert_eq!(lab.sh("ls w").out, "SearchModeInfo\nconfig.toml\nmaterials\n");
    lab.sh("touch fail-init; nmz init -force config.toml materials w").exits(1).says("init script exited 1");
}

#[test]
fn a_workspace_that_namazu_wrote_goes_on() {
    let lab = workspace("", "");
    let runs = [("ab", true, 10), ("ba", false, 40), ("ab", true, 20), ("aa", true, 10)];
    for (run, (entities, successful, time)) in runs.into_iter().enumerate() {
        let write =
            |name: &str, value: Value| lab.write(&format!("w/0000000{run}/{name}"), &value.to_string());
        write("result.json", json!({ "successful": successful, "required_time": time, "metadata": {} }));
        lab.write(&format!("w/0000000{run}/history"), "\x7f\x03\x01\x01gob");
        for (index, entity) in entities.chars().enumerate() {
            let uuid = format!("{run}-{index}");
            let action = json!({ "class": "NopAction", "entity": entity, "option": {}, "uuid": uuid, "event_uuid": uuid });
            write(&format!("actions/{index}.action.json"), action);
            let event =
                json!({ "class": "LogEvent", "entity": entity, "option": { "l": ["x"] }, "uuid": uuid });
            write(&format!("actions/{index}.event.json"), event);
        }
    }
    let tool = |line: &str| lab.sh(&format!("nmz tools {line}")).succeeds().out;
    assert_eq!(tool("summary w"), "00000001 caused failure\n");
    assert_eq!(tool("summary -list-up-over-average w"), "00000001\n");
    assert_eq!(tool("visualize -mode gnuplot w"), "1 1\n2 1\n3 1\n4 2\n");
    assert_eq!(tool("visualize -mode gnuplot -po-reduction=false w"), "1 1\n2 2\n3 2\n4 3\n");
    let dump = tool("dump-trace -trace-path w/00000001/history");
    assert!(dump.starts_with(
        "0: NopAction[b@?] for LogEvent[b@?]\n - Event option:\n -- l: []interface {}{\"x\"}\n1: "
    ));
    lab.sh("nmz run w && cat w/00000004/result.json").succeeds();
}

#[test]
fn an_orchestrator_or_an_autopilot_decides_for_inspectors() {
    let lab = Lab::new();
    lab.write(
        "pilot.yaml",
        "restPort: 10081\nskipInitOrchestrator: true\nexplorePolicyParam: {faultActionProbability: 1}",
    );
    lab.sh("iptables -A INPUT -p icmp -j NFQUEUE --queue-num 7").succeeds();
    let ping = || lab.sh("ping -c 1 -W 0.3 127.0.0.1").code;
    let inspector =
        lab.start("nmz inspectors ethernet -nfq-number 7 -autopilot pilot.yaml").once_it_says("serving");
    eventually("a ping passes", || ping() == 0);
    let enable = r"printf 'POST /api/v3/control?op=enableOrchestration HTTP/1.0\r\n\r\n' >&3; cat <&3";
    lab.sh(&format!("bash -c \"exec 3<>/dev/tcp/127.0.0.1/10081; {enable}\"")).says("200 OK");
    assert_eq!(ping(), 1);
    inspector.stop(Signal::SIGINT).succeeds().says("failed 1");

    let server = lab.start("nmz orchestrator").once_it_says("http://127.0.0.1:10080/api/v3");
    let target = lab.start("sleep 100");
    let url = "-orchestrator-url http://localhost:10080/api/v3";
    let inspector =
        lab.start(&format!("nmz inspectors proc {url} -watch-interval 1ms -pid {}", target.pid()));
    let policy = || lab.sh(&format!("chrt -p {}", target.pid())).out;
    eventually("the thread is rescheduled", || policy().contains("BATCH"));
    inspector.stop(Signal::SIGINT).succeeds();
    assert!(policy().contains("OTHER"));
    server.stop(Signal::SIGINT).succeeds().says("thread event");
}

#[test]
fn what_is_gone_or_wrong_is_explained() {
    let lab = Lab::new();
    lab.write("open.json", r#"{"restPort": 10080, "listenAddress": "0.0.0.0"}"#);
    lab.write("config.hcl", "");
    for (line, code, cause) in [
        ("inspectors ethernet -hookswitch ipc:///tmp/zmq", 1, "nmz-net --openflow"),
        ("inspectors ethernet -nfq-number -1", 1, "nmz-net --openflow"),
        ("container run -it --rm ubuntu bash", 1, "nmz-net --pid"),
        (
            "inspectors proc -cmd true -autopilot a.toml -orchestrator-url http://localhost/api/v3",
            1,
            "-autopilot",
        ),
        ("inspectors proc -cmd no-such-program", 1, "cannot run"),
        ("inspectors proc -cmd true -pid 1", 2, "cannot be used with"),
        ("inspectors fs -nonsense", 2, "nonsense"),
        ("orchestrator open.json", 1, "`insecure = true`"),
        ("orchestrator config.hcl", 1, "must end in"),
        ("tools summary tmp", 1, "no workspace"),
        ("inspectors fs -help", 0, "mount-point"),
    ] {
        lab.sh(&format!("nmz {line}")).exits(code).says(cause);
    }
    let help = lab.sh("nmz --help").out;
    assert!(
        ["init", "orchestrator", "inspectors", "tools", "container"]
            .iter()
            .all(|name| !help.contains(&format!("  {name} ")))
    );
}

#[test]
fn force_spares_a_run_under_way_and_linked_materials_and_numbers_are_not_used_twice() {
    let lab = workspace("", "echo begun; until [ -e go ]; do sleep 0.01; done");
    let run = lab.start("nmz run w").once_it_says("begun");
    lab.sh("nmz init -force config.toml materials w").exits(1).says("in use by a run");
    lab.write("go", "");
    run.wait().succeeds();
    lab.sh("mv w/00000000 archived && nmz run w && test -e w/00000001/result.json").succeeds();
    lab.sh("echo data >w/materials/big && ln -s $PWD/w/materials/big materials/").succeeds();
    lab.sh("nmz init -force config.toml materials w").exits(1).says("it holds");
}

#[test]
fn a_killed_proc_inspector_ends_its_command() {
    let lab = Lab::new();
    lab.write("work.sh", "echo begun; exec sleep 600");
    lab.start("nmz inspectors proc -cmd 'sh work.sh'")
        .once_it_says("begun")
        .stop(Signal::SIGKILL)
        .says("saw ");
}
