package nmz;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.SocketChannel;
import java.util.Queue;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;

/** A connection to nmz, which one thread uses at a time. conversation.rs describes what is said. */
final class Channel {
    private static final int LONGEST_FIELD = 1000;
    private static final Queue<Channel> IDLE = new ConcurrentLinkedQueue<>();
    private static final Set<String> UNWANTED = ConcurrentHashMap.newKeySet();

    private final SocketChannel socket = SocketChannel.open(StandardProtocolFamily.UNIX);
    private final Selector selector = Selector.open();
    private final ByteBuffer answers = ByteBuffer.allocateDirect(4096);

    private Channel() throws IOException {
        // An interrupt would close a blocking channel.
        socket.configureBlocking(false);
        socket.connect(UnixDomainSocketAddress.of(System.getenv("NMZ_AGENT_SOCKET")));
        socket.register(selector, SelectionKey.OP_READ);
    }

    /** Loads what a conversation needs, which would otherwise hold up the program's first event. */
    static void prepare() {
        tell("matched", "");
    }

    static void tell(String word, String subject) {
        ask(word, subject, "");
    }

    /** Returns the class of the exception to throw, if any. Without nmz, the program just runs. */
    static String ask(String word, String subject, String text) {
        String topic = word.concat(subject);
        if (UNWANTED.contains(topic)) {
            return null;
        }
        String thread = Thread.currentThread().getName();
        String answer = "enough";
        try {
            Channel channel = IDLE.poll();
            channel = channel == null ? new Channel() : channel;
            answer = channel.exchange(String.join("\t", word, field(thread), field(subject), field(text)));
            IDLE.add(channel);
        } catch (IOException | RuntimeException gone) {
            // There is nobody to tell.
        }
        if (answer.equals("enough")) {
            UNWANTED.add(topic);
        }
        return answer.startsWith("raise ") ? answer.substring("raise ".length()) : null;
    }

    private static String field(String text) {
        return text.substring(0, Math.min(text.length(), LONGEST_FIELD)).replace('\t', ' ').replace('\n', ' ');
    }

    private String exchange(String request) throws IOException {
        socket.write(UTF_8.encode(request.concat("\n")));
        for (answers.clear(); ; ) {
            if (socket.read(answers) < 0 || !answers.hasRemaining()) {
                throw new IOException("nmz is gone");
            }
            String text = UTF_8.decode(answers.duplicate().flip()).toString().replace("wait\n", "");
            if (text.endsWith("\n")) {
                return text.strip();
            }
            // An interrupted thread cannot sleep, and other threads must go on seeing that it is interrupted.
            if (selector.select() == 0) {
                Thread.yield();
            }
            selector.selectedKeys().clear();
        }
    }
}
