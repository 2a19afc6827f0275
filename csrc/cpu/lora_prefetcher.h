// Fetching memory ahead of its use, in the gaps of loops that are bound by arithmetic.
#pragma once

#include <algorithm>

#include "common/portability.h"

namespace altopt {

// The memory of the next LoRA pair, which loops fetch a line at a time while they keep the arithmetic units busy.
class Prefetcher {
 public:
  // Called once in each turn of a loop.
  struct Lines {
    const char* next;
    int64_t stride;

    ALTOPT_INLINE void fetch() {
      __builtin_prefetch(next, 0, 2);
      next += stride;
    }
  };

  // A higher rank takes more turns for each line, so it fetches more slowly, over all of its work.
  explicit Prefetcher(int64_t rank = 1) : stride_(std::clamp<int64_t>(768 / rank, 4, 48)) {}

  void add(const void* start, int64_t bytes) {
    if (bytes <= kMostBytes) ranges_[count_++] = {static_cast<const char*>(start), bytes};
  }

  // The lines for a loop of so many turns; when all is fetched, a line that is at hand.
  ALTOPT_INLINE Lines take(int64_t turns) {
    if (current_ == count_) return {reinterpret_cast<const char*>(this), 0};
    Range& range = ranges_[current_];
    const Lines lines{range.next, stride_};
    range.next += turns * stride_;
    if ((range.bytes -= turns * stride_) <= 0) ++current_;
    return lines;
  }

 private:
  static constexpr int64_t kMostBytes = 1 << 20;
  struct Range {
    const char* next;
    int64_t bytes;
  } ranges_[8];
  int64_t stride_;
  int count_ = 0, current_ = 0;
};

}  // namespace altopt
