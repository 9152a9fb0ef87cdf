// Buried in a large program: four threads each run 3,000 request handlers, which keep their accounts in
// 256 locked shards. One handler also raises a quota, and does that after it has dropped the lock.
#include <array>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>

constexpr unsigned HANDLERS = 3000, SHARDS = 256, WORKERS = 4, UPGRADE = 1871;

struct Shard {
    std::mutex mutex;
    unsigned long calls = 0, bytes = 0, quota = 0;
};

static Shard shards[SHARDS];

template <unsigned Opcode> unsigned encoded_size(unsigned request) {
    unsigned hash = (request + Opcode) * (2 * Opcode + 40503);
    return 16 + (hash >> Opcode % 13) % (Opcode % 97 + 3);
}

template <unsigned Opcode> unsigned handle(unsigned request) {
    Shard &shard = shards[Opcode * 37 % SHARDS];
    unsigned size = encoded_size<Opcode>(request);
    std::unique_lock guard(shard.mutex);
    shard.calls++;
    shard.bytes += size;
    if constexpr (Opcode == UPGRADE) {
#ifndef FIXED
        guard.unlock();
#endif
        unsigned long quota = shard.quota + 100;
        shard.quota = quota;
    }
    return size;
}

template <unsigned... Opcodes> constexpr auto make_table(std::integer_sequence<unsigned, Opcodes...>) {
    return std::array<unsigned (*)(unsigned), HANDLERS>{handle<Opcodes>...};
}

static constexpr auto table = make_table(std::make_integer_sequence<unsigned, HANDLERS>());

int main() {
    std::thread workers[WORKERS];
    unsigned long sent[WORKERS] = {};
    for (unsigned id = 0; id < WORKERS; id++) {
        workers[id] = std::thread([id, &sent] {
            for (unsigned request = 0; request < HANDLERS; request++)
                sent[id] += table[(request + id * 701) % HANDLERS](request);
        });
    }
    unsigned long expected = 0, calls = 0, bytes = 0, quota = 0;
    for (unsigned id = 0; id < WORKERS; id++) {
        workers[id].join();
        expected += sent[id];
    }
    for (const Shard &shard : shards) {
        calls += shard.calls;
        bytes += shard.bytes;
        quota += shard.quota;
    }
    if (calls != WORKERS * HANDLERS || bytes != expected || quota != WORKERS * 100) {
        std::fprintf(stderr, "accounts are off: %lu calls, %lu bytes, quota %lu\n", calls, bytes, quota);
        return 1;
    }
}
