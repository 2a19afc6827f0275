// Cutting the jobs of one call into pieces that threads share.
#pragma once

#include <algorithm>
#include <vector>

#include "common/portability.h"

namespace altopt {

struct Range {
  int64_t begin, size;

  int64_t end() const { return begin + size; }
};

// [0, total) in the fewest pieces of at most `most`, as equal as multiples of `unit` can be. `unit` divides `most`.
class Pieces {
 public:
  Pieces(int64_t total, int64_t most, int64_t unit)
      : total_(total), size_(total ? ceil_div(ceil_div(total, ceil_div(total, most)), unit) * unit : unit) {}

  int64_t count() const { return ceil_div(total_, size_); }

  // Empty past the last.
  Range operator[](int64_t index) const {
    const int64_t begin = std::min(index * size_, total_);
    return {begin, std::min(size_, total_ - begin)};
  }

 private:
  int64_t total_, size_;
};

// Waking a thread costs more than it saves on fewer elements than this.
inline int useful_threads(int threads, int64_t elements) { return elements < 32768 ? 1 : threads; }

}  // namespace altopt
