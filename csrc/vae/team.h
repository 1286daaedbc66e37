// Threads that take one frame through the network together.
#pragma once

#include <atomic>
#include <thread>

#include "vae/plan.h"

namespace pylatent::vae {

constexpr int kLargestTeam = 4;  // more would mostly wait for each other

struct Team {
  int size;
  struct alignas(64) {
    std::atomic<int> taken{0}, done{0};  // the number of the last call of `share`
  } parts[kLargestTeam]{};
};

// All members make the same calls of `share`. Each does its own part, whose memory is in its cache,
// and then any that is not yet taken. So no member waits for another that starts late.
class Member {
 public:
  Member(Team& team, int index) : team_(team), index_(index) {}

  int team_size() const { return team_.size; }

  // Has work(range) called on ranges that cover [0, count), and waits for them all.
  template <class Work>
  void share(int count, Work work) {
    const int size = team_.size;
    if (size == 1) return work(Range{0, count});
    ++call_;
    for (int i = 0; i < size; ++i) {
      const int part = (index_ + i) % size;
      auto& [taken, done] = team_.parts[part];
      if (int last = call_ - 1; taken == last && taken.compare_exchange_strong(last, call_)) {
        const Range range{count * part / size, count * (part + 1) / size};
        if (range.first < range.last) work(range);
        done = call_;
      }
    }
    for (int part = 0; part < size; ++part)
      for (int spins = 0; team_.parts[part].done < call_; ++spins)
        if (spins > kSpins) std::this_thread::yield();
  }

 private:
  static constexpr int kSpins = 50000;  // about as long as a part takes
  Team& team_;
  int index_, call_ = 0;
};

}  // namespace pylatent::vae
