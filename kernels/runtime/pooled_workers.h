// Splits work between the calling thread and helpers from a pool.
//
// Threads take the next part from a shared count, and the caller takes parts too. So the work finishes even if no
// helper ever starts, as when the pool is busy with other ops.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <new>
#include <thread>

#include "runtime/float_mode.h"
#include "runtime/workers.h"

namespace tfbuild {

class PooledWorkers : public Workers {
 public:
  using Work = std::function<void(Index part, int worker)>;

  void Run(Index parts, const Work& work) override { RunOn(Count(), parts, work); }

  // As `Run`, on at most `threads` threads. A `bad_alloc` in a part is thrown here, once all parts have ended.
  void RunOn(int threads, Index parts, const Work& work) {
    const int helpers = static_cast<int>(std::min<Index>({threads, parts, PoolSize() - busy_})) - 1;
    if (helpers < 1) {
      const Busy busy;
      for (Index part = 0; part < parts; ++part) work(part, 0);
      return;
    }
    // A helper that wakes late finds no part left, and then touches only the job, which it shares in owning.
    const auto job = std::make_shared<Job>(parts, work);
    try {
      for (int worker = 1; worker <= helpers; ++worker) {
        Schedule([job, worker, mode = CurrentFloatMode()] {
          const ScopedFloatMode callers_mode(mode);
          job->TakeParts(worker);
        });
      }
    } catch (const std::bad_alloc&) {
      // The threads that were scheduled do the work.
    }
    job->TakeParts(0);
    job->Wait();
    if (job->lacked_memory) throw std::bad_alloc();
  }

 protected:
  virtual int PoolSize() const = 0;
  virtual void Schedule(std::function<void()> helper) = 0;

 private:
  // Threads that are inside a fast kernel. When independent ops already fill the cores, helpers only get in the way.
  static inline std::atomic<int> busy_{0};

  struct Busy {
    Busy() { ++busy_; }
    ~Busy() { --busy_; }
  };

  struct Job {
    Job(Index parts, const Work& work) : parts(parts), work(work) {}

    void TakeParts(int worker) {
      Index taken = 0;
      if (next < parts) {
        const Busy busy;
        for (Index part = next++; part < parts; part = next++, ++taken) {
          try {
            work(part, worker);
          } catch (const std::bad_alloc&) {
            lacked_memory = true;
          }
        }
      }
      // Only now, so that the caller's next `Run` does not find this thread still counted as busy.
      finished += taken;
    }

    void Wait() const {
      constexpr int kYieldsBeforeSleep = 2000;
      for (Index waits = 0; finished < parts; ++waits) {
        if (waits < kYieldsBeforeSleep) {
          std::this_thread::yield();
        } else {
          std::this_thread::sleep_for(std::chrono::microseconds(50));
        }
      }
    }

    const Index parts;
    const Work& work;
    std::atomic<Index> next{0}, finished{0};
    std::atomic<bool> lacked_memory{false};
  };
};

}  // namespace tfbuild
