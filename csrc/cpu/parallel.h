// Spreads independent tasks over torch's OpenMP pool.
#pragma once

#include <cstdint>
#include <exception>

namespace altopt {

// Calls `task(index)` for each index below `count`, in any order. The first exception is rethrown at the end.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    std::exception_ptr failure;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t index = 0; index < count; ++index) {
      try {
        task(index);
      } catch (const std::exception&) {
#pragma omp critical
        if (!failure) failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  (void)threads;
  for (int64_t index = 0; index < count; ++index) task(index);
}

}  // namespace altopt
