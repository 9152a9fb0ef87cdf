// A sweeper closes a session that it saw idle, though a client has taken it meanwhile.

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ConcurrentLinkedDeque;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicBoolean;

final class Sessions {
    static final boolean FIXED = Boolean.getBoolean("fixed");

    static final class Session {
        private final AtomicBoolean isLeased = new AtomicBoolean();
        private volatile boolean isOpen = true;

        boolean isIdle() {
            return !isLeased.get();
        }

        boolean lease() {
            return isLeased.compareAndSet(false, true);
        }

        void release() {
            isLeased.set(false);
        }

        boolean isOpen() {
            return isOpen;
        }

        void close() {
            isOpen = false;
        }

        int query(int key) {
            if (!isOpen) {
                throw new IllegalStateException("the session was closed under its user");
            }
            return key * key;
        }
    }

    static final class Pool {
        private final ConcurrentLinkedDeque<Session> sessions = new ConcurrentLinkedDeque<>();

        Session take() {
            for (Session session : sessions) {
                if (session.lease() && session.isOpen()) {
                    return session;
                }
            }
            Session fresh = new Session();
            fresh.lease();
            sessions.add(fresh);
            return fresh;
        }

        void sweep() {
            for (Session session : sessions) {
                if (FIXED ? session.lease() : session.isIdle()) {
                    session.close();
                    sessions.remove(session);
                }
            }
        }
    }

    static int serve(Pool pool, int key) {
        Session session = pool.take();
        try {
            return session.query(key);
        } finally {
            session.release();
        }
    }

    public static void main(String[] arguments) throws Exception {
        Pool pool = new Pool();
        serve(pool, 0);
        ExecutorService workers = Executors.newFixedThreadPool(2);
        try {
            List<Future<?>> tasks = new ArrayList<>();
            tasks.add(workers.submit(pool::sweep));
            // The next requests come a little later.
            Thread.sleep(20);
            for (int key = 1; key <= 3; key++) {
                int wanted = key;
                tasks.add(workers.submit(() -> serve(pool, wanted)));
            }
            for (Future<?> task : tasks) {
                task.get();
            }
        } finally {
            workers.shutdown();
        }
    }
}
