// What the host asks of the devices: it launches work, and it waits. A copy to the host lands only when it waits.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <vector>

namespace fake_gpu {

// As in torch.cuda.set_sync_debug_mode.
enum SyncMode { kAllowSyncs, kWarnOfSyncs, kRefuseSyncs };

inline std::atomic<int64_t> launches = 0, syncs = 0;
inline std::atomic<int> sync_mode = kAllowSyncs;

// Memory that nothing has written yet reads as NaN in every floating-point type, and as -1 in the signed integers.
inline void poison(void* memory, size_t bytes) {
  if (bytes) std::memset(memory, 0xFF, bytes);
}

// Non-blocking copies to pinned memory, in the order of their launches.
class LateCopies {
 public:
  // Takes back the values that were just copied to the dense tensor `target`.
  void delay(const at::Tensor& target) {
    std::lock_guard guard(mutex_);
    auto* start = static_cast<char*>(target.data_ptr());
    copies_.push_back({launches, target.storage(), start, {start, start + target.nbytes()}});
    poison(start, target.nbytes());
  }

  void land_up_to(int64_t launch) {
    std::lock_guard guard(mutex_);
    for (; !copies_.empty() && copies_.front().launch <= launch; copies_.pop_front()) copies_.front().land();
  }

  // The device works in order, so a later copy from or to the same memory sees the earlier ones.
  void land_in(const c10::Storage& storage) {
    std::lock_guard guard(mutex_);
    std::erase_if(copies_, [&](const Copy& copy) {
      bool is_there = copy.storage.is_alias_of(storage);
      if (is_there) copy.land();
      return is_there;
    });
  }

 private:
  struct Copy {
    int64_t launch;
    c10::Storage storage;
    char* target;
    std::vector<char> values;

    void land() const { std::copy(values.begin(), values.end(), target); }
  };

  std::mutex mutex_;
  std::deque<Copy> copies_;
};

// Never destroyed, since its storages may belong to a Python that has already shut down.
inline LateCopies& late_copies = *new LateCopies;

// The host waits until the devices have nothing left to do.
inline void synchronize(const std::string& cause) {
  TORCH_CHECK(sync_mode != kRefuseSyncs, "called a synchronizing CUDA operation: ", cause);
  if (sync_mode == kWarnOfSyncs) TORCH_WARN("called a synchronizing CUDA operation: ", cause);
  ++syncs;
  late_copies.land_up_to(launches);
}

}  // namespace fake_gpu
