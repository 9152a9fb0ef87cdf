// Lock-order deadlock: a transfer locks its source and then its destination, so two in opposite
// directions can each hold the lock that the other needs.
#include <cstdio>
#include <mutex>
#include <thread>

class Account {
  public:
    explicit Account(long opening) : balance_(opening) {}

    void transfer(Account &to, long amount) {
#ifdef FIXED
        std::scoped_lock both(mutex_, to.mutex_);
#else
        std::lock_guard source(mutex_);
        std::lock_guard destination(to.mutex_);
#endif
        if (balance_ >= amount) {
            balance_ -= amount;
            to.balance_ += amount;
        }
    }

    long balance() {
        std::lock_guard guard(mutex_);
        return balance_;
    }

  private:
    std::mutex mutex_;
    long balance_;
};

int main() {
    Account current(500), savings(500);
    std::thread save([&] { current.transfer(savings, 120); });
    std::thread withdraw([&] { savings.transfer(current, 70); });
    save.join();
    withdraw.join();
    if (current.balance() != 450 || savings.balance() != 550) {
        std::fprintf(stderr, "balances are %ld and %ld\n", current.balance(), savings.balance());
        return 1;
    }
}
