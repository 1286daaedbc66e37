// Threads that take one frame through the network together.
#pragma once

#include <atomic>
#include <thread>

#include "encoder/plan.h"

namespace pylatent::encoder {

// All members make the same calls of `share`. A part goes to whoever asks first, so one that is
// late, or is run only after the others, holds nobody up.
class Member {
 public:
  struct Team {
    int size;
    alignas(64) std::atomic<int> taken{0}, done{0};  // parts, counted through all calls
  };

  explicit Member(Team* team) : team_(team) {}  // null for a thread that works alone

  int team_size() const { return team_ ? team_->size : 1; }

  // Has work(range) called on ranges that cover [0, count), and waits for them all.
  template <class Work>
  void share(int count, Work work) {
    if (!team_) return work(Range{0, count});
    const int parts = team_->size, first = end_;
    end_ += parts;
    for (int next = team_->taken; next < end_;) {
      if (!team_->taken.compare_exchange_weak(next, next + 1)) continue;
      work(Range{count * (next - first) / parts, count * (next - first + 1) / parts});
      ++team_->done;
      next = team_->taken;
    }
    for (int spins = 0; team_->done < end_; ++spins)
      if (spins > kSpins) std::this_thread::yield();
  }

 private:
  static constexpr int kSpins = 20000;  // some microseconds: about as long as a part takes
  Team* team_;
  int end_ = 0;
};

}  // namespace pylatent::encoder
