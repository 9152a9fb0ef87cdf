// Needs three threads: a replica goes offline to compact if the other is online. Both can pass that test
// together, which does harm only if a client reads before either is back.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <thread>
#include <vector>

class Cluster {
  public:
    void compact(int replica) {
        if (!take_offline(1u << replica))
            return;
        auto &log = logs_[replica];
        log.erase(std::unique(log.begin(), log.end()), log.end());
        online_ |= 1u << replica;
    }

    bool can_serve() const { return online_ != 0; }

  private:
    static constexpr unsigned BOTH = 3;

    bool take_offline(unsigned bit) {
#ifdef FIXED
        unsigned expected = BOTH;
        return online_.compare_exchange_strong(expected, BOTH & ~bit);
#else
        if (online_ != BOTH)
            return false;
        online_ &= ~bit;
        return true;
#endif
    }

    std::atomic<unsigned> online_{BOTH};
    std::vector<int> logs_[2] = {{1, 1, 2, 3, 3}, {1, 2, 2, 3, 3}};
};

int main() {
    Cluster cluster;
    bool served = false;
    std::thread first([&] { cluster.compact(0); });
    std::thread second([&] { cluster.compact(1); });
    std::thread client([&] {
        served = cluster.can_serve();
    });
    first.join();
    second.join();
    client.join();
    if (!served) {
        std::fprintf(stderr, "no replica was online\n");
        return 1;
    }
}
