// Broken lock-free queue: push() links its node behind the tail and then moves the tail. Two producers
// can link behind the same node, which drops a message.
#include <atomic>
#include <cstdio>
#include <thread>

struct Message {
    int payload = 0;
    std::atomic<Message *> next{nullptr};
};

// Many producers, one consumer. Messages must outlive the mailbox's use.
class Mailbox {
  public:
    void push(Message *message) {
#ifdef FIXED
        tail_.exchange(message)->next.store(message);
#else
        tail_.load()->next.store(message);
        tail_.store(message);
#endif
    }

    Message *pop() {
        Message *next = head_->next.load();
        if (next)
            head_ = next;
        return next;
    }

  private:
    Message stub_;
    Message *head_ = &stub_;
    std::atomic<Message *> tail_{&stub_};
};

int main() {
    Mailbox mailbox;
    Message messages[4];
    auto produce = [&](int first) {
        for (int i = first; i < first + 2; i++) {
            messages[i].payload = 1 << i;
            mailbox.push(&messages[i]);
        }
    };
    int received = 0;
    auto drain = [&] {
        while (Message *message = mailbox.pop())
            received += message->payload;
    };
    std::thread left(produce, 0), right(produce, 2);
    drain();
    left.join();
    right.join();
    drain();
    if (received != 0xf) {
        std::fprintf(stderr, "received messages %#x of 0xf\n", received);
        return 1;
    }
}
