package nmz;

import java.util.StringJoiner;
import org.jboss.byteman.rule.Rule;
import org.jboss.byteman.rule.exception.ThrowException;
import org.jboss.byteman.rule.helper.Helper;

/** What Byteman's rules call. */
public class Events extends Helper {
    private static final int LONGEST_VALUE = 60;

    public Events(Rule rule) {
        super(rule);
    }

    /** {@code values} begins with the object whose method it is. */
    public void called(String method, Object[] values) {
        StringJoiner text = new StringJoiner(", ");
        for (int index = 1; index < values.length; index++) {
            text.add(describe(values[index]));
        }
        report("call", method, text.toString());
    }

    public void returned(String method) {
        report("return", method, "");
    }

    public void returned(String method, Object result) {
        report("return", method, describe(result));
    }

    public void threw(String method, Throwable exception) {
        report("return", method, "raised " + exception.getClass().getName());
    }

    protected final void report(String word, String name, String text) {
        // A user's rule may be about a class that the channel uses. Byteman undoes this when the rule ends.
        Rule.disableTriggersInternal();
        String exception = Channel.ask(word, name, text);
        if (exception != null) {
            raise(exception);
        }
    }

    private void raise(String name) {
        try {
            var type = Class.forName(name, true, rule.getLoader()).asSubclass(Throwable.class);
            Throwable exception;
            try {
                exception = type.getConstructor(String.class).newInstance("raised by nmz");
            } catch (NoSuchMethodException lacking) {
                exception = type.getConstructor().newInstance();
            }
            throw new ThrowException(exception);
        } catch (ReflectiveOperationException | ClassCastException error) {
            Channel.tell("error", "a rule cannot raise " + name + ": " + error);
        }
    }

    /** The program's own {@code toString} could take locks or change things, so it is never called. */
    private static String describe(Object value) {
        if (value instanceof String text) {
            return '"' + (text.length() > LONGEST_VALUE ? text.substring(0, LONGEST_VALUE) + "..." : text) + '"';
        }
        if (value instanceof Enum<?> constant) {
            return constant.name();
        }
        boolean isBoxed = value instanceof Boolean || value instanceof Character
            || value instanceof Number && value.getClass().getPackageName().equals("java.lang");
        if (value == null || isBoxed) {
            return String.valueOf(value);
        }
        String type = value.getClass().getTypeName();
        return "<" + type.substring(type.lastIndexOf('.') + 1) + ">";
    }
}
