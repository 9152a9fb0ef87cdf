package net.osrg.namazu;

import java.util.Map;
import java.util.StringJoiner;
import java.util.TreeMap;
import nmz.Events;
import org.jboss.byteman.rule.Rule;

/** The helper that rules written for Namazu name. */
public class PBEQHelper extends Events {
    private static volatile boolean isStopped;

    public PBEQHelper(Rule rule) {
        super(rule);
    }

    public void eventFuncCall(String name) {
        send("call", name, null, null);
    }

    public void eventFuncCall(String name, String classFilter) {
        send("call", name, null, classFilter);
    }

    public void eventFuncCall(String name, Map<String, Object> arguments) {
        send("call", name, arguments, null);
    }

    public void eventFuncCall(String name, Map<String, Object> arguments, String classFilter) {
        send("call", name, arguments, classFilter);
    }

    public void eventFuncReturn(String name) {
        send("return", name, null, null);
    }

    public void eventFuncReturn(String name, String classFilter) {
        send("return", name, null, classFilter);
    }

    public void eventFuncReturn(String name, Map<String, Object> arguments) {
        send("return", name, arguments, null);
    }

    public void eventFuncReturn(String name, Map<String, Object> arguments, String classFilter) {
        send("return", name, arguments, classFilter);
    }

    public void stopInspection() {
        isStopped = true;
    }

    private void send(String word, String name, Map<String, Object> arguments, String classFilter) {
        Rule.disableTriggersInternal();
        if (isStopped || classFilter != null && !isOnStack(classFilter)) {
            return;
        }
        StringJoiner text = new StringJoiner(", ");
        if (arguments != null) {
            new TreeMap<>(arguments).forEach((key, value) -> text.add(key + "=" + value));
        }
        report(word, name, text.toString());
    }

    private static boolean isOnStack(String className) {
        return StackWalker.getInstance().walk(frames -> frames.anyMatch(f -> f.getClassName().equals(className)));
    }
}
