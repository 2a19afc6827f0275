// Fetching memory ahead of its use, in the gaps of loops that are bound by arithmetic.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace altopt {

// The memory that a LoRA step needs next, which loops fetch a line at a time while they keep the arithmetic units busy.
class Prefetcher {
 public:
  // For a loop whose turns take about `Cycles` each. Call `fetch` once in each.
  template <int Cycles>
  struct Lines {
    static constexpr int kEachTurn = (Cycles + 7) / 8;
    const char* next;
    int64_t stride;

    ALTOPT_INLINE void fetch() {
      ALTOPT_EACH(kEachTurn, line) prefetch(next, line * stride);
      next = address_of(next, kEachTurn * stride);
    }
  };

  // A higher rank and narrower vectors take longer over each line, so they fetch more slowly: in a burst, lines would
  // stall the processor.
  explicit Prefetcher(int64_t rank) : bytes_in_8_cycles_(std::min<int64_t>(kCacheLine, 100 * kLanes / (rank + 10))) {}

  void add(const void* start, int64_t bytes) {
    if (bytes <= kMostBytes) ranges_[count_++] = {static_cast<const char*>(start), bytes};
  }

  // The lines for a loop of so many turns; when all is fetched, a line that is at hand.
  template <int Cycles>
  ALTOPT_INLINE Lines<Cycles> take(int64_t turns) {
    if (current_ == count_) return {reinterpret_cast<const char*>(this), 0};
    Range& range = ranges_[current_];
    const Lines<Cycles> lines{range.next, bytes_in_8_cycles_ * Cycles / (8 * Lines<Cycles>::kEachTurn)};
    const int64_t bytes = turns * lines.kEachTurn * lines.stride;
    range.next = address_of(range.next, bytes);
    if ((range.bytes -= bytes) <= 0) ++current_;
    return lines;
  }

 private:
  static constexpr int64_t kMostBytes = 1 << 20;
  struct Range {
    const char* next;
    int64_t bytes;
  } ranges_[8];
  int64_t bytes_in_8_cycles_;
  int count_ = 0, current_ = 0;
};

}  // namespace altopt
