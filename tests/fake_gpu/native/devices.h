// What torch asks of a kind of device: how many there are, the current one, streams, events and random generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "memory.h"

namespace fake_gpu {

using c10::Device, c10::DeviceIndex, c10::Stream;

inline DeviceIndex device_count = kMostDevices;

inline DeviceIndex resolved(DeviceIndex index) {
  TORCH_CHECK(index < device_count, "CUDA error: invalid device ordinal");
  return index < 0 ? current_device : index;
}

// Streams are only names: all work runs at once, in the order of its launches. An event is the count of the launches
// before it, plus one so that it is not a null pointer.
class DeviceGuard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { current_device = resolved(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, std::exchange(current_device, resolved(device.index()))};
  }

  Stream getStream(Device device) const override { return stream(device, current_streams_[resolved(device.index())]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++streams_made_); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams_[next.device_index()], next.id()));
  }
  void synchronizeStream(const Stream&) const override { synchronize("Stream.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { synchronize("synchronize"); }

  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(launches + 1);
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override {
    late_copies.land_up_to(launches_before(event));
    return true;
  }
  // Waiting for an event counts as a sync only if the device then has nothing left to do.
  void synchronizeEvent(void* event) const override {
    if (event && launches_before(event) == launches) synchronize("Event.synchronize");
    late_copies.land_up_to(launches_before(event));
  }

 private:
  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, {c10::kCUDA, resolved(device.index())}, id);
  }
  static int64_t launches_before(void* event) { return reinterpret_cast<int64_t>(event) - 1; }

  static inline thread_local c10::StreamId current_streams_[kMostDevices] = {};
  static inline std::atomic<c10::StreamId> streams_made_ = 0;
};

struct DeviceGenerator : at::CPUGeneratorImpl {
  explicit DeviceGenerator(DeviceIndex index) { device_ = Device(c10::kCUDA, index); }
};

// Python's `torch.cuda.default_generators` owns these.
inline at::CPUGeneratorImpl* default_generators[kMostDevices];

// While this lives, the CPU's kernels draw from a seed that a device's generator chose. So a device has random numbers
// of its own, unlike the CPU's, and leaves the CPU's sequence as it was.
class BorrowedRandomness {
 public:
  explicit BorrowedRandomness(at::CPUGeneratorImpl& source) { host_.set_current_seed(source.random64()); }
  ~BorrowedRandomness() { host_.set_state(state_); }

 private:
  at::Generator host_ = at::detail::getDefaultCPUGenerator();
  at::Tensor state_ = host_.get_state();
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return fake_gpu::current_device; }
  bool isPinnedPtr(const void* address) const override { return PinnedAllocator::holds(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<DeviceGenerator>(index); }
};

}  // namespace fake_gpu
