// Large blocks of memory that are used again after they are freed.
//
// glibc hands a large block back to the system, and faulting its pages in again on every step costs more than most
// kernels do. This pool keeps freed pages mapped. Neighbouring idle ranges merge, and a request is cut from the
// smallest that fits, so blocks of one size serve requests of another.
//
// Three rules bound what is kept:
// - Idle memory starts with a small allowance, which grows only when the pool has to map again what it gave back.
//   So a large tensor that is made once goes back at once.
// - Live and idle memory together stay near the most that was ever live.
// - A range that has been idle for long goes back the next time that the pool is used.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <limits>
#include <map>
#include <mutex>

namespace tfbuild {

class PagePool {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::size_t kFirstAllowance = 32 << 20;

  explicit PagePool(Clock::duration longest_idle = std::chrono::seconds(30)) : longest_idle_(longest_idle) {}
  PagePool(const PagePool&) = delete;
  ~PagePool() { ShrinkIdleTo(0); }

  // Null if the system has too little.
  void* Take(std::size_t bytes) {
    if (bytes == 0 || bytes > std::numeric_limits<std::size_t>::max() / 4) return nullptr;
    const std::size_t size = (bytes + page_ - 1) / page_ * page_;
    const std::lock_guard<std::mutex> lock(mutex_);
    // The entry is made first, so that a `bad_alloc` leaves the pool as it was.
    auto entry = live_.extract(live_.emplace(nullptr, Range{size, {}}).first);
    char* block = CutFromIdle(size);
    if (!block) block = Map(size);
    if (!block) return nullptr;
    entry.key() = block;
    live_.insert(std::move(entry));
    live_bytes_ += size;
    most_live_ = std::max(most_live_, live_bytes_);
    return block;
  }

  // Allocates nothing, so it cannot fail.
  void Give(void* block) {
    const Clock::time_point now = Clock::now();
    const std::lock_guard<std::mutex> lock(mutex_);
    auto entry = live_.extract(static_cast<char*>(block));
    live_bytes_ -= entry.mapped().size;
    idle_bytes_ += entry.mapped().size;
    entry.mapped().freed = now;
    DropUnusedRanges(now);
    const auto range = idle_.insert(std::move(entry)).position;
    MergeWithNext(range);
    if (range != idle_.begin()) MergeWithNext(std::prev(range));
    ShrinkIdleTo(allowance_);
  }

  std::size_t IdleBytes() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return idle_bytes_;
  }

  // All that was ever mapped, each byte of which had to be faulted in.
  std::size_t MappedBytes() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return mapped_bytes_;
  }

 private:
  struct Range {
    std::size_t size;
    Clock::time_point freed;
  };
  using Ranges = std::map<char*, Range>;

  char* CutFromIdle(std::size_t size) {
    auto best = idle_.end();
    for (auto range = idle_.begin(); range != idle_.end(); ++range) {
      if (range->second.size >= size && (best == idle_.end() || range->second.size < best->second.size)) best = range;
    }
    return best == idle_.end() ? nullptr : CutEnd(best, size);
  }

  // From the end, as new mappings appear below the old ones and so merge with what is left.
  char* CutEnd(Ranges::iterator range, std::size_t size) {
    range->second.size -= size;
    idle_bytes_ -= size;
    char* const block = range->first + range->second.size;
    if (range->second.size == 0) idle_.erase(range);
    return block;
  }

  char* Map(std::size_t size) {
    const std::size_t regretted = std::min(size, given_back_);
    given_back_ -= regretted;
    allowance_ += regretted;
    // A fifth more leaves room for the gaps between live blocks.
    const std::size_t live = live_bytes_ + size, peak = std::max(most_live_, live);
    ShrinkIdleTo(peak + peak / 5 + kFirstAllowance - live);
    const auto map = [size] { return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); };
    void* block = map();
    if (block == MAP_FAILED) {
      ShrinkIdleTo(0);
      block = map();
    }
    if (block == MAP_FAILED) return nullptr;
    madvise(block, size, MADV_HUGEPAGE);
    mapped_bytes_ += size;
    return static_cast<char*>(block);
  }

  void MergeWithNext(Ranges::iterator range) {
    const auto next = std::next(range);
    if (next == idle_.end() || range->first + range->second.size != next->first) return;
    range->second = {range->second.size + next->second.size, std::max(range->second.freed, next->second.freed)};
    idle_.erase(next);
  }

  // The smallest ranges go first, as they serve the fewest requests.
  void ShrinkIdleTo(std::size_t limit) {
    while (idle_bytes_ > limit) {
      const auto smallest = std::min_element(
          idle_.begin(), idle_.end(), [](const auto& a, const auto& b) { return a.second.size < b.second.size; });
      const std::size_t excess = (idle_bytes_ - limit + page_ - 1) / page_ * page_;
      const std::size_t size = std::min(smallest->second.size, excess);
      munmap(CutEnd(smallest, size), size);
      given_back_ += size;
    }
  }

  void DropUnusedRanges(Clock::time_point now) {
    if (now - period_start_ < longest_idle_) return;
    period_start_ = now;
    for (auto next = idle_.begin(); next != idle_.end();) {
      const auto range = next++;
      const std::size_t size = range->second.size;
      if (now - range->second.freed >= longest_idle_) munmap(CutEnd(range, size), size);
    }
  }

  const Clock::duration longest_idle_;
  const std::size_t page_ = sysconf(_SC_PAGESIZE);
  std::mutex mutex_;
  Ranges live_, idle_;
  std::size_t live_bytes_ = 0, idle_bytes_ = 0, most_live_ = 0, mapped_bytes_ = 0;
  std::size_t allowance_ = kFirstAllowance, given_back_ = 0;
  Clock::time_point period_start_ = Clock::now();
};

}  // namespace tfbuild
