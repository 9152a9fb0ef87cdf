//! Events from inside Python and the JVM.

use serde_json::Value;

use crate::support::{Ended, Lab};

/// Debian's, and the latest. Since 3.12 the agent has other hooks.
const PYTHONS: [&str; 2] = ["/usr/bin/python3 -B", "latest-python3 -B"];
const PYTHON: &str = PYTHONS[0];
const JAVA: &str = "java -XX:-UsePerfData -XX:TieredStopAtLevel=1";

/// One run, with these rules.
fn replay(lab: &Lab, workload: &str, choice: &str, rules: &[&str]) -> Ended {
    lab.rules(rules);
    let keys = format!("timeout = '30s'\nfaults = ['exception']\nworkload = '{workload}'\n{choice}");
    lab.write("nmz.toml", &format!("{keys}\n{}", lab.read("rules.toml")));
    lab.sh("rm -rf .nmz; nmz replay --runs 1 nmz.toml")
}

/// `judge` is given the run of each Python.
fn python(lab: &Lab, source: &str, choice: &str, rules: &[&str], judge: impl Fn(Ended) -> Ended) {
    lab.write("shop.py", source);
    for python in PYTHONS {
        judge(replay(lab, &format!("{python} shop.py"), &format!("python = {choice}"), rules));
    }
}

fn java(lab: &Lab, source: &str, choice: &str, rules: &[&str]) -> Ended {
    lab.write("Shop.java", source);
    lab.sh("javac -J-XX:-UsePerfData -J-XX:TieredStopAtLevel=1 Shop.java").succeeds();
    replay(lab, &format!("{JAVA} Shop"), &format!("java = {choice}"), rules)
}

/// Those of the first run, each as its op, its target and its text.
fn events(lab: &Lab) -> Vec<String> {
    let shown = lab.sh("nmz show 1 --json --events --layer app").succeeds().json();
    let words = |event: &Value| {
        ["op", "target", "text"]
            .map(|key| event[key].as_str().unwrap_or_default())
            .join(" ")
            .trim()
            .to_owned()
    };
    shown["events"].as_array().unwrap().iter().map(words).collect()
}

#[test]
fn a_pytest_race_is_found_with_no_option_and_its_order_replays() {
    let lab = Lab::new();
    lab.sh("cp $EXAMPLES/zoo/coupons.py .").succeeds();
    let hunt = |variables: &str, runs| {
        let command = "/usr/bin/pytest-3 -q -p no:cacheprovider coupons.py";
        lab.sh(&format!(
            "{variables} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 nmz run --json --runs {runs} -- {command}"
        ))
    };
    hunt("FIXED=1", 6).succeeds().says("function events");
    let found = hunt("", 100).exits(1).json();
    let file = found["failures"][0]["file"].as_str().unwrap();
    assert!(lab.read(file).contains("caller = \"ThreadPoolExecutor-"), "{}", lab.read(file));
    lab.sh(&format!("nmz replay {file}")).exits(1).says("test_a_coupon_is_good_for_one_order");
}

#[test]
fn a_java_race_is_found_and_its_twin_passes() {
    let lab = Lab::new();
    let hunt = |options: &str, fixed: bool| {
        lab.sh(&format!("nmz run {options} --java Sessions -- {JAVA} -Dfixed={fixed} -cp $ZOO Sessions"))
    };
    hunt("--runs 100", false).exits(1).says("closed under its user");
    hunt("--runs 6", true).succeeds().says("function events");
}

#[test]
fn python_events_carry_arguments_and_result_or_exception() {
    let lab = Lab::new();
    let source = r#"
class Loud:
    def __repr__(self): raise SystemExit(9)
def add(a, *rest, b=None): return a + 1
def check(thing):
    try: raise KeyError
    finally: pass
def calm():
    try: check({"k": [1, "x\ty"]})
    except KeyError: return None
def count():
    yield 1
    yield 2
add(1, Loud(), b=b"x"); calm(); list(count())
"#;
    let expected = [
        "call shop.add a=1, b=b'x', rest=(<Loud>)",
        "return shop.add 2",
        "call shop.calm",
        r"call shop.check thing={'k': [1, 'x\ty']}",
        "return shop.check raised KeyError",
        "return shop.calm None",
        "call shop.count",
        "return shop.count None",
    ];
    python(&lab, source, "{ functions = ['shop'] }", &[], |ended| {
        assert_eq!(events(&lab), expected);
        ended.succeeds()
    });
}

#[test]
fn a_python_function_is_failed_again_and_again() {
    let lab = Lab::new();
    let source = "
def pay(): print('paid')
for _ in range(4):
    try: pay()
    except (TimeoutError, ValueError) as error: print(type(error).__name__)
exit(1)";
    let rules = [
        "when = { op = 'call', nth = 1 }; do = { raise = 'TimeoutError' }",
        "when = { op = 'call', nth = 3 }; do = { raise = 'binascii.Error' }",
        "when = { op = 'return', target = 'shop.pay', nth = 3 }; do = { raise = 'ValueError' }",
    ];
    let choice = "{ functions = ['shop.pay'] }";
    let logs = [
        (&rules[..2], "TimeoutError\npaid\nError\npaid\n"),
        (&rules[2..], "paid\npaid\npaid\nValueError\npaid\n"),
    ];
    for (rules, log) in logs {
        python(&lab, source, choice, rules, |ended| {
            assert_eq!(lab.read(".nmz/runs/1/workload.log"), log);
            ended.exits(1)
        });
    }
    let misspelt = "when = { op = 'call' }; do = { raise = 'Tmeout' }";
    python(&lab, source, choice, &[misspelt], |ended| ended.exits(2).says("cannot raise Tmeout"));
}

#[test]
fn a_hold_does_not_undo_what_other_threads_do_to_shared_variables() {
    let source = "
import threading, time
def main():
    total = 0
    def add():
        nonlocal total
        time.sleep(0.05); total += 1
    def look():
        return total
    thread = threading.Thread(target=add); thread.start()
    look(); thread.join()
    assert total == 1
main()";
    let rule = "when = { op = 'call', target = '*.look' }; do = { hold = '200ms' }";
    python(&Lab::new(), source, "{ functions = ['shop'] }", &[rule], |ended| ended.succeeds().says("held 1"));
}

#[test]
fn hot_and_lonely_lines_cost_nothing_until_a_rule_names_them() {
    let lab = Lab::new();
    let source = "def step(n):\n    return n\nfor n in range(300_000):\n    step(n)";
    let choice = "{ functions = ['shop.step'], lines = ['shop'] }";
    python(&lab, source, choice, &[], |ended| ended.succeeds().says("2000 function events"));
    let rules = [
        "when = { node = 'main', op = 'call', target = 'shop.step', nth = 1500 }; do = { hold = '1ms' }",
        "when = { op = 'line', target = 'shop.py:2', nth = 20 }; do = { hold = '1ms' }",
    ];
    python(&lab, source, choice, &rules, |ended| ended.succeeds().says("2520 function events; held 2"));
}

#[test]
fn a_line_that_ran_alone_is_an_event_once_there_are_threads() {
    let source = "import threading
def step():
    pass
step(); step(); step(); thread = threading.Thread(target=step); thread.start(); thread.join()";
    let rule = "when = { op = 'line', target = 'shop.py:3', message = 'concurrent' }; do = { hold = '1ms' }";
    python(&Lab::new(), source, "{ lines = ['./'] }", &[rule], |ended| ended.succeeds().says("held 1"));
}

#[test]
fn the_agent_leaves_descriptors_mocks_and_variables_alone() {
    let source = "
import os, weakref
from unittest import mock
os.closerange(3, 100)
files = [open(os.devnull) for _ in range(9)]
for file in files: file.read()
with mock.patch('os.lstat') as lstat, mock.patch('os.getcwd') as getcwd:
    exec(compile('pass', 'new.py', 'exec'))
assert not lstat.called and not getcwd.called
def closure():
    thing = type('T', (), {})(); alive = weakref.ref(thing); get = lambda: alive()
    del thing; assert get() is None
closure()";
    python(&Lab::new(), source, "{ lines = ['./'] }", &[], Ended::succeeds);
}

#[test]
fn forked_and_started_pythons_report_and_keep_their_own_sitecustomize() {
    let lab = Lab::new();
    lab.write("own/sitecustomize.py", "import builtins; builtins.MINE = 1");
    let source = "
import os, subprocess, sys
def work(where): assert MINE and sys.modules['sitecustomize'].builtins
if sys.argv[1:]: sys.exit(work('started'))
work('parent')
if os.fork() == 0: os._exit(work('forked') or 0)
assert os.wait()[1] == 0
subprocess.run([sys.executable, '-B', 'shop.py', 'again'], check=True)";
    lab.write("shop.py", source);
    lab.sh(&format!("PYTHONPATH=own nmz run --runs 1 --python shop.work -- {PYTHON} shop.py")).succeeds();
    let calls = Vec::from_iter(events(&lab).into_iter().filter(|event| event.starts_with("call")));
    assert_eq!(calls, ["parent", "forked", "started"].map(|at| format!("call shop.work where='{at}'")));
}

#[test]
fn what_keeps_an_agent_from_seeing_is_said() {
    let lab = Lab::new();
    lab.write("shop.py", "def pay(): pass\npay()\nimport sys; sys.settrace(None)");
    lab.sh(&format!("nmz run --runs 1 --python shop.pay --python shop.pya -- {PYTHON} shop.py"))
        .says("`shop.pya` matches no code")
        .says("let go of the agent");
    lab.sh(&format!("nmz run --runs 1 --python shop -- env PYTHONPATH=. {PYTHON} shop.py"))
        .says("what PYTHONPATH holds");
    lab.sh("BYTEMAN_HOME=/none nmz run --java a -- true").exits(2).says("install libbyteman-java");
    lab.sh("nmz run --faults exception -- true").exits(2).says("needs a rule");
}

#[test]
fn a_program_that_cannot_bear_a_tracer_is_not_blamed() {
    let lab = Lab::new();
    lab.sh(&format!("nmz run --runs 3 -- {PYTHON} -c 'import sys; assert not sys.gettrace()'"))
        .succeeds()
        .says("so they are left alone")
        .says("3 passed");
}

#[test]
fn lines_that_only_failures_cover_are_ranked() {
    let lab = Lab::new();
    let source = "import os\nif int(os.environ['NMZ_SEED']) % 3 == 0:\n    lost = True\n    exit(1)\n";
    lab.write("shop.py", source);
    let found =
        lab.sh(&format!("nmz run --json -j 1 --seed 1 --runs 12 --keep-going -- {PYTHON} shop.py")).exits(1);
    let run = &found.json()["failures"][0]["run"];
    lab.sh(&format!("nmz show {run}")).says("code that goes with it:\n    shop.py:3: ");
    let shown = lab.sh(&format!("nmz show --json {run}")).json();
    assert_eq!(shown["covered"].as_array().unwrap().len(), 4);
    assert_eq!(shown["suspects"].as_array().unwrap().len(), 2);
}

#[test]
fn a_failure_file_of_format_6_still_replays() {
    let lab = Lab::new();
    lab.write("old.toml", include_str!("../data/failure-format-6.toml"));
    lab.write("shop.py", "import threading\ndef pay():\n    pass\nthreading.Thread(target=pay).start()\nimport time; time.sleep(0.2); pay()");
    lab.sh("nmz replay old.toml").exits(1).says("TimeoutError: raised by nmz").says("held 1, failed 1");
}

#[test]
fn a_python_vector_is_compared_under_many_schedules() {
    let lab = Lab::new();
    lab.sh("cp -r $EXAMPLES/corpus/tally . && sed -i 's/with lock:/if lock:/' tally/test_case/tally.py")
        .succeeds();
    let vector = |name: &str, rest: &str| {
        lab.write(&format!("tally/test_vectors/{name}.json"), &format!(r#"{{"module": "tally", {rest}}}"#))
    };
    vector("raises", r#""function": "count_words", "lib_state_in": [[], {}]"#);
    vector("lacking", r#""function": "count_wrods""#);
    vector("misspelt", r#""function": "count_words", "lib_state_out": {"reslt": 1}"#);
    vector(
        "true",
        r#""function": "count_words", "lib_state_in": [["a"], {}], "lib_state_out": {"result": true}"#,
    );
    lab.write(
        "tally/test_case/token.py",
        "class T:\n __slots__ = 'a',\ndef make():\n t = T(); t.a = {None: 1}; return t",
    );
    let slots = r#"{"module": "token", "function": "make", "lib_state_out": {"result": {"a": {"null": 1}}}}"#;
    lab.write("tally/test_vectors/slots.json", slots);
    lab.sh("nmz test --keep-going --runs 60 tally")
        .exits(1)
        .says("after.counts.to is 1 where 2 is expected")
        .says("it raised ValueError: nothing to count")
        .says("tally has no function `count_wrods`")
        .says("has `reslt`, which is none of")
        .says("result is 1 where true is expected")
        .says("2 passed, 3 failed, 2 errors");
}

#[test]
fn java_events_carry_arguments_and_result_or_exception_and_can_be_failed() {
    let lab = Lab::new();
    let source = r#"public class Shop {
        static long add(int a, String[] b) { return a + 1; }
        synchronized void add(String a) { throw new IllegalStateException(); }
        static String name(Object thing) throws java.io.IOException { return "x"; }
        public String toString() { throw new Error(); }
        public static void main(String[] all) throws Exception {
            Thread.currentThread().interrupt();
            add(1, all);
            if (!Thread.interrupted()) System.exit(9);
            try { new Shop().add("a"); } catch (IllegalStateException expected) {}
            name(new Shop());
            name(null);
        }
    }"#;
    let rules = [
        "when = { op = 'call', target = 'Shop.add', caller = 'main', nth = 1 }; do = { hold = '20ms' }",
        "when = { op = 'call', target = 'Shop.name', nth = 2 }; do = { raise = 'java.io.IOException' }",
    ];
    java(&lab, source, "{ methods = ['Shop.add', '*.name'] }", &rules)
        .exits(1)
        .says("java.io.IOException: raised by nmz");
    let expected = [
        "call Shop.add 1, <String[]>",
        "return Shop.add 2",
        "call Shop.add \"a\"",
        "return Shop.add raised java.lang.IllegalStateException",
        "call Shop.name <Shop>",
        "return Shop.name \"x\"",
        "call Shop.name null",
    ];
    assert_eq!(events(&lab)[..7], expected);
}

#[test]
fn a_synchronized_method_is_held_outside_its_monitor_and_all_else_is_as_it_was() {
    let source = r#"public class Shop {
        static class Saved implements java.io.Serializable { public synchronized void touch() {} }
        int stock = 1;
        synchronized boolean has(long wanted, int spare) { return Thread.holdsLock(this) && stock >= wanted; }
        synchronized void take() { stock--; }
        static synchronized void idle() { if (!Thread.holdsLock(Shop.class)) System.exit(7); }
        void buy() { if (has(1, 0)) take(); }
        public static void main(String[] all) throws Exception {
            for (int n = 0; n < 40; n++) Shop.class.getDeclaredMethod("idle").invoke(null);
            if (Saved.class.getMethod("touch").getModifiers() == 1) System.exit(8);
            Shop shop = new Shop();
            Thread rival = new Thread(shop::buy);
            rival.start();
            Thread.sleep(300);
            rival.interrupt();
            shop.buy();
            if (!rival.isInterrupted()) System.exit(9);
            rival.join();
            System.exit(-shop.stock * 3);
        }
    }"#;
    let rule = "when = { op = 'call', target = 'Shop.take', nth = 1 }; do = { hold = '2s' }";
    java(&Lab::new(), source, "{ methods = ['*'] }", &[rule]).exits(1).says("exited 3");
}

#[test]
fn rule_files_for_namazu_s_helper_work() {
    let lab = Lab::new();
    let source = "public class Shop {
        static class Clerk { static void work() { pay(1); } }
        static void pay(int amount) {}
        static void close() {}
        public static void main(String[] all) { pay(2); Clerk.work(); close(); pay(3); }
    }";
    let rule = |method: &str, place: &str, action: &str| {
        format!(
            "RULE {method} {place}\r\nCLASS Shop\r\nMETHOD {method}\r\nHELPER net.osrg.namazu.PBEQHelper\r\nAT {place}\r\n\
             BIND all = new java.util.HashMap()\r\nIF true\r\nDO {action}\r\nENDRULE\r\n"
        )
    };
    let rules = [
        rule("pay", "ENTRY", r#"all.put("amount", "" + $1); eventFuncCall("pay", all)"#),
        rule("pay", "EXIT", r#"eventFuncReturn("by clerk", "Shop$Clerk")"#),
        rule("close", "EXIT", r#"eventFuncReturn("close"); stopInspection()"#),
    ];
    lab.write("own rules.btm", &format!("\u{feff}{}", rules.concat()));
    java(&lab, source, "{ byteman = ['own rules.btm'] }", &[]).succeeds();
    assert_eq!(events(&lab), ["call pay amount=2", "call pay amount=1", "return by clerk", "return close"]);
    lab.write("own rules.btm", &rule("pay", "ENTRY", "eventFuncCal()"));
    lab.sh("nmz replay --runs 1 nmz.toml").says("cannot apply the rule `pay ENTRY` of own rules.btm");
    lab.write("own rules.btm", "RULE unfinished\n");
    lab.sh("nmz replay --runs 1 nmz.toml").exits(2).says("Byteman cannot start").says("own rules.btm");
}
