// The devices' memory, which is the host's with another label, and pinned memory.
#pragma once

#include <map>

#include "activity.h"

namespace fake_gpu {

constexpr int kMostDevices = 2;
inline thread_local c10::DeviceIndex current_device = 0;

struct Usage {
  std::atomic<int64_t> bytes = 0, peak = 0;

  void reset_peak() { peak = bytes.load(); }
};
inline Usage usage[kMostDevices];

// Counts a storage of the host as a device's, for as long as the returned pointer lives.
inline c10::DataPtr move_to_device(c10::Storage host, c10::DeviceIndex index) {
  struct Block {
    c10::Storage host;
    Usage& usage;
    ~Block() { usage.bytes -= host.nbytes(); }
  };
  Usage& used = usage[index];
  used.peak = std::max<int64_t>(used.peak, used.bytes += host.nbytes());
  return {host.mutable_data(), new Block{host, used}, [](void* block) { delete static_cast<Block*>(block); },
          c10::Device(c10::kCUDA, index)};
}

struct HostBackedAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

struct DeviceAllocator : HostBackedAllocator {
  // The tests of 64-bit offsets use a few pages of a huge tensor, and the others must stay unmapped.
  static constexpr size_t kMostPoisonedBytes = size_t{1} << 30;

  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetAllocator(c10::kCPU));
    if (bytes <= kMostPoisonedBytes) poison(host.mutable_data(), bytes);
    return move_to_device(host, current_device);
  }
};
inline DeviceAllocator device_allocator;

class PinnedAllocator : public HostBackedAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto* start = static_cast<char*>(std::aligned_alloc(64, bytes / 64 * 64 + 64));
    std::lock_guard guard(mutex_);
    ends_[start] = start + bytes;
    return {start, start, &release, c10::kCPU};
  }

  static bool holds(const void* address) {
    std::lock_guard guard(mutex_);
    auto next = ends_.upper_bound(address);
    return next != ends_.begin() && address <= std::prev(next)->second;
  }

 private:
  static void release(void* start) {
    std::lock_guard guard(mutex_);
    ends_.erase(start);
    std::free(start);
  }

  static inline std::mutex mutex_;
  static inline auto& ends_ = *new std::map<const void*, const void*>;  // Tensors can outlive static objects.
};
inline PinnedAllocator pinned_allocator;

// The host's name for a device's storage. It does not keep the memory alive.
inline c10::Storage seen_from_host(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), c10::DataPtr(storage.mutable_data(), c10::kCPU),
          c10::GetAllocator(c10::kCPU), /*resizable=*/true};
}

// A tensor with the type and layout of `like`, on the device of `storage`.
inline at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return tensor;
}

}  // namespace fake_gpu
