// How Python reaches a kernel: by name, with a table of records that it has checked and packed.
//
// A record is a struct of 8-byte fields only (pointers, int64_t, double), so it has no padding and Triton reads the
// same table. A test holds each to its `Record` in altopt/kernels/, field by field.
#pragma once

#include <cstddef>
#include <cstdint>

namespace altopt {

template <class Record>
struct Call {
  const Record* records;         // In host memory.
  const Record* device_records;  // The same table where the kernel runs.
  int64_t count;
  int threads;   // CPU only.
  int device;    // CUDA only.
  void* stream;  // CUDA only.
};

using Runner = void (*)(const Call<void>&);

bool register_operation(const char* name, size_t record_size, Runner run);

template <class Record, void (*Function)(const Call<Record>&)>
void run_typed(const Call<void>& call) {
  Function({static_cast<const Record*>(call.records), static_cast<const Record*>(call.device_records), call.count,
            call.threads, call.device, call.stream});
}

}  // namespace altopt

// Offers `void function(const Call<Record>&)` to Python under the function's name. It may throw std::exception.
#define ALTOPT_OPERATION(function, Record)  \
  static const bool function##_registered = \
      ::altopt::register_operation(#function, sizeof(Record), ::altopt::run_typed<Record, function>)
