// Cutting the jobs of one call into pieces that threads share.
#pragma once

#include <algorithm>
#include <vector>

#include "common/codec.h"
#include "common/operation.h"
#include "cpu/parallel.h"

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

// Calls `body(job, range)` on all the elements of all jobs, in ranges that start on a block's edge.
template <class Record, class Body>
void for_each_range(const Call<Record>& call, const Body& body) {
  std::vector<std::pair<const Record*, Range>> tasks;
  int64_t elements = 0;
  for (const Record* job = call.records; job < call.records + call.count; ++job) {
    const Pieces pieces(job->size, 128 * kBlockSize, kBlockSize);
    for (int64_t piece = 0; piece < pieces.count(); ++piece) tasks.emplace_back(job, pieces[piece]);
    elements += job->size;
  }
  parallel_for(tasks.size(), useful_threads(call.threads, elements),
               [&](int64_t index) { body(*tasks[index].first, tasks[index].second); });
}

}  // namespace altopt
