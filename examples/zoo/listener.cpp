// Use after free: publish() copies the listener's address under the lock and calls it outside, by which
// time its owner may have unsubscribed and deleted it.
#include <cstdio>
#include <memory>
#include <mutex>
#include <thread>

struct Listener {
    virtual ~Listener() = default;
    virtual void on_progress(int percent) = 0;
};

struct ProgressBar : Listener {
    void on_progress(int percent) override { cells = percent / 5; }
    int cells = 0;
};

class Download {
  public:
    void subscribe(Listener *listener) {
        std::lock_guard guard(mutex_);
        listener_ = listener;
    }

    // The listener is not called once this has returned.
    void unsubscribe() { subscribe(nullptr); }

    void publish(int percent) {
        std::unique_lock guard(mutex_);
        Listener *listener = listener_;
#ifndef FIXED
        guard.unlock();
#endif
        if (listener)
            listener->on_progress(percent);
    }

  private:
    std::mutex mutex_;
    Listener *listener_ = nullptr;
};

int main() {
    Download download;
    auto bar = std::make_unique<ProgressBar>();
    download.subscribe(bar.get());
    std::thread network([&] { download.publish(100); });
    download.unsubscribe();
    int cells = bar->cells;
    bar.reset();
    network.join();
    if (cells != 0 && cells != 20) {
        std::fprintf(stderr, "the bar shows %d cells\n", cells);
        return 1;
    }
}
