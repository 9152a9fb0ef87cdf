package nmz;

import java.lang.instrument.Instrumentation;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.ProtectionDomain;
import java.util.ArrayList;
import java.util.List;
import java.util.regex.Pattern;
import org.jboss.byteman.agent.RuleScript;
import org.jboss.byteman.agent.Transform;
import org.jboss.byteman.agent.Transformer;
import org.jboss.byteman.agent.check.ClassChecker;
import org.jboss.byteman.modules.NonModuleSystem;
import org.jboss.byteman.objectweb.asm.ClassReader;
import org.jboss.byteman.objectweb.asm.ClassWriter;
import org.jboss.byteman.objectweb.asm.Opcodes;
import org.jboss.byteman.objectweb.asm.Type;
import org.jboss.byteman.objectweb.asm.tree.ClassNode;
import org.jboss.byteman.objectweb.asm.tree.MethodNode;
import org.jboss.byteman.rule.Rule;

/** Byteman takes no patterns, so the rules for a class are written just before it is loaded. */
public final class Agent extends Transformer {
    private static final int WITHOUT_SOURCE = Opcodes.ACC_ABSTRACT | Opcodes.ACC_NATIVE | Opcodes.ACC_SYNTHETIC;
    /** What a rule can spell. That leaves out constructors. */
    private static final Pattern SPELLABLE = Pattern.compile("[\\p{L}\\w$.]+");

    private record Choice(String text, Pattern pattern) {}

    private final List<Choice> choices = new ArrayList<>();

    /** The user's own. */
    private final List<RuleScript> given = scriptRepository.currentRules();

    private Agent(Instrumentation jvm, Path folder, List<String> names, List<String> scripts) throws Exception {
        super(jvm, new NonModuleSystem(), names, scripts, false);
        // With this set, a Byteman agent of the program's own would refuse to start.
        System.clearProperty(AGENT_VERSION);
        for (String text : Files.readAllLines(folder.resolve("methods"))) {
            // A package or a class stands for all that is in it.
            String pattern = Pattern.quote(text).replace("*", "\\E.*\\Q") + "([.$].*)?";
            choices.add(new Choice(text, Pattern.compile(pattern)));
        }
    }

    public static void premain(String arguments, Instrumentation jvm) {
        Channel.prepare();
        try {
            Path folder = Path.of(System.getenv("NMZ_AGENT"));
            List<String> names = new ArrayList<>(), scripts = new ArrayList<>();
            for (Path file; Files.exists(file = folder.resolve(names.size() + ".btm")); ) {
                String[] parts = Files.readString(file).split("\n", 2);
                names.add(parts[0]);
                scripts.add(parts[1]);
            }
            Agent agent = new Agent(jvm, folder, names, scripts);
            if (agent.given.size() < scripts.size()) {
                throw new IllegalArgumentException("one of " + names + " has no rule from RULE to ENDRULE");
            }
            jvm.addTransformer(agent, true);
            if (!scripts.isEmpty()) {
                agent.installBootScripts();
                Runtime.getRuntime().addShutdownHook(new Thread(agent::reportBrokenRules, "nmz"));
            }
        } catch (Exception | LinkageError error) {
            Channel.tell("error", "Byteman cannot start: " + error);
        }
    }

    @Override
    public byte[] transform(ClassLoader loader, String name, Class<?> old, ProtectionDomain domain, byte[] bytes) {
        boolean wasEnabled = Rule.disableTriggersInternal();
        try {
            if (name == null) {
                return null;
            }
            // Reflection makes classes of the JDK's in loaders of their own.
            boolean isOfJdk = loader == null || loader == ClassLoader.getPlatformClassLoader() || name.startsWith("jdk/");
            byte[] prepared = isOfJdk ? bytes : prepare(loader, name.replace('/', '.'), bytes);
            reportBrokenRules();
            return super.transform(loader, name, old, domain, prepared);
        } catch (Exception error) {
            Channel.tell("warning", "Byteman cannot change some classes: " + error);
            return null;
        } finally {
            if (wasEnabled) {
                Rule.enableTriggersInternal();
            }
        }
    }

    /** Byteman checks a rule when it first applies, and then only leaves it out. */
    private void reportBrokenRules() {
        for (RuleScript rule : given) {
            for (Transform use : rule.allTransforms()) {
                if (use.getThrowable() != null || use.getRule() != null && use.getRule().isCheckFailed()) {
                    String warning = "Byteman cannot apply the rule `%s` of %s; the program's log may say why";
                    Channel.tell("warning", warning.formatted(rule.getName(), rule.getFile()));
                }
            }
        }
    }

    /** Writes the rules for a class, and returns it as they need it. */
    private byte[] prepare(ClassLoader loader, String owner, byte[] bytes) throws Exception {
        if (!mayChoose(owner)) {
            return bytes;
        }
        ClassNode type = new ClassNode();
        new ClassReader(bytes).accept(type, 0);
        int methods = type.methods.size();
        StringBuilder script = new StringBuilder();
        for (MethodNode method : List.copyOf(type.methods)) {
            String name = owner + "." + method.name;
            if ((method.access & WITHOUT_SOURCE) == 0 && SPELLABLE.matcher(name).matches() && chooses(name)) {
                boolean isVoid = Type.getReturnType(method.desc).getSort() == Type.VOID;
                script.append(rule(owner, method, "ENTRY", "called", ", $*"));
                script.append(rule(owner, method, "EXIT", "returned", isVoid ? "" : ", $!"));
                script.append(rule(owner, method, "EXCEPTION EXIT", "threw", ", $^"));
                if ((method.access & Opcodes.ACC_SYNCHRONIZED) != 0 && !hasComputedVersion(type, loader)) {
                    Monitors.moveInwards(type, method);
                }
            }
        }
        synchronized (scriptRepository) {
            for (RuleScript rule : scriptRepository.processScripts(script.toString(), owner)) {
                // Several loaders may each load the class.
                if (scriptRepository.scriptForRuleName(rule.getName()) == null) {
                    scriptRepository.addScript(rule);
                }
            }
        }
        if (type.methods.size() == methods) {
            return bytes;
        }
        ClassWriter writer = new ClassWriter(ClassWriter.COMPUTE_MAXS);
        type.accept(writer);
        return writer.toByteArray();
    }

    /** Then its serialVersionUID depends on which methods are synchronized. */
    private boolean hasComputedVersion(ClassNode type, ClassLoader loader) {
        if (type.fields.stream().anyMatch(field -> field.name.equals("serialVersionUID"))) {
            return false;
        }
        List<String> ancestors = new ArrayList<>(type.interfaces);
        ancestors.add(type.superName);
        for (int next = 0; next < ancestors.size(); next++) {
            ClassChecker ancestor = getClassChecker(ancestors.get(next).replace('/', '.'), loader);
            for (int index = 0; ancestor != null && index < ancestor.getInterfaceCount(); index++) {
                ancestors.add(ancestor.getInterface(index));
            }
            if (ancestor != null && ancestor.getSuper() != null) {
                ancestors.add(ancestor.getSuper());
            }
        }
        return ancestors.stream().anyMatch(name -> name.replace('/', '.').equals("java.io.Serializable"));
    }

    private boolean mayChoose(String owner) {
        for (Choice choice : choices) {
            var matcher = choice.pattern.matcher(owner + ".");
            if (matcher.matches() || matcher.hitEnd()) {
                return true;
            }
        }
        return false;
    }

    private boolean chooses(String method) {
        boolean isChosen = false;
        for (Choice choice : choices) {
            if (choice.pattern.matcher(method).matches()) {
                Channel.tell("matched", choice.text);
                isChosen = true;
            }
        }
        return isChosen;
    }

    private static String rule(String owner, MethodNode method, String place, String action, String value) {
        List<String> parameters = new ArrayList<>();
        for (Type parameter : Type.getArgumentTypes(method.desc)) {
            parameters.add(parameter.getClassName());
        }
        return """
            RULE %1$s.%2$s%3$s %5$s
            CLASS %1$s
            METHOD %2$s(%4$s)
            HELPER nmz.Events
            AT %5$s
            IF true
            DO %6$s("%1$s.%2$s"%7$s)
            ENDRULE
            """.formatted(owner, method.name, method.desc, String.join(",", parameters), place, action, value);
    }
}
