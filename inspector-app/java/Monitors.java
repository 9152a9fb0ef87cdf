package nmz;

import org.jboss.byteman.objectweb.asm.Opcodes;
import org.jboss.byteman.objectweb.asm.Type;
import org.jboss.byteman.objectweb.asm.tree.ClassNode;
import org.jboss.byteman.objectweb.asm.tree.MethodNode;

/** A thread that is held inside a synchronized method keeps its rivals out, so events must come outside. */
final class Monitors {
    private Monitors() {}

    /** Moves the code and the monitor to a private method, which this one then calls. */
    static void moveInwards(ClassNode type, MethodNode method) {
        int ifStatic = method.access & Opcodes.ACC_STATIC;
        int access = Opcodes.ACC_PRIVATE | Opcodes.ACC_SYNTHETIC | Opcodes.ACC_SYNCHRONIZED | ifStatic;
        MethodNode body = new MethodNode(access, method.name + "$locked", method.desc, null, null);
        body.instructions.add(method.instructions);
        body.tryCatchBlocks.addAll(method.tryCatchBlocks);
        body.localVariables = method.localVariables;
        type.methods.add(body);

        method.access &= ~Opcodes.ACC_SYNCHRONIZED;
        method.tryCatchBlocks.clear();
        method.localVariables = null;
        method.visibleLocalVariableAnnotations = method.invisibleLocalVariableAnnotations = null;
        int slot = 0;
        if (ifStatic == 0) {
            method.visitVarInsn(Opcodes.ALOAD, slot++);
        }
        for (Type parameter : Type.getArgumentTypes(method.desc)) {
            method.visitVarInsn(parameter.getOpcode(Opcodes.ILOAD), slot);
            slot += parameter.getSize();
        }
        int call = ifStatic == 0 ? Opcodes.INVOKESPECIAL : Opcodes.INVOKESTATIC;
        method.visitMethodInsn(call, type.name, body.name, body.desc, false);
        method.visitInsn(Type.getReturnType(method.desc).getOpcode(Opcodes.IRETURN));
    }
}
