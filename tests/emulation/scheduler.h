// Runs a grid on one core: block after block, with a fiber for each thread.
//
// A thread runs until it must wait, and a warp runs to its next __syncthreads before another starts. That is the most
// hostile order for code that lacks a barrier, and it is reversed from one block to the next.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "fiber.h"

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr int kLanes = 32;

enum class State { kReady, kAtWarpSync, kAtBarrier, kExited };

struct Thread {
  explicit Thread(void (*entry)()) : fiber(entry) {}
  Fiber fiber;
  dim3 index;
  int lane = 0, line = 0;
  State state = State::kExited;
  unsigned mask = 0;
  uint64_t offered = 0;
};

class Scheduler {
 public:
  std::string fault;  // Why the last grid stopped; empty if it finished.
  std::vector<unsigned char> dynamic_shared;
  uint64_t exchanged[kLanes];  // What each lane in `present` offered at the running warp's last sync.
  unsigned present = 0;
  int votes = 0;  // How many threads offered a non-zero value at the last barrier.

  static Scheduler& instance() {
    static Scheduler scheduler;
    return scheduler;
  }

  int lane() const { return running_->lane; }

  void run_grid(dim3 grid, dim3 block, size_t shared_bytes, std::function<void()> kernel) {
    gridDim = grid, blockDim = block, kernel_ = std::move(kernel);
    fault.clear();
    dynamic_shared = std::vector<unsigned char>(shared_bytes);  // Exactly sized, for AddressSanitizer.
    count_ = block.x * block.y * block.z;
    while (int(threads_.size()) < count_) threads_.push_back(std::make_unique<Thread>(thread_main));
    for (int i = 0; i < count_; ++i) threads_[i]->index = unravel(i, block), threads_[i]->lane = i % kLanes;
    const uint64_t blocks = uint64_t(grid.x) * grid.y * grid.z;
    const bool last_first = ++grids_ % 2;
    for (uint64_t i = 0; i < blocks && fault.empty(); ++i) {
      blockIdx = unravel(last_first ? blocks - 1 - i : i, grid);
      reversed_ = (grids_ + i) % 2;
      run_block();
    }
    if (!fault.empty()) threads_.clear();  // They are stuck inside the kernel.
  }

  void wait(State state, int line, unsigned mask, uint64_t offered) {
    Thread& self = *running_;
    self.state = state, self.line = line, self.mask = mask, self.offered = offered;
    self.fiber.switch_to(host_);
  }

  void fail(const char* what, int line) {
    if (fault.empty()) fault = std::string(what) + " (line " + std::to_string(line) + ")";
  }

 private:
  static dim3 unravel(uint64_t i, dim3 size) { return dim3(i % size.x, i / size.x % size.y, i / size.x / size.y); }

  static void thread_main() {
    Scheduler& self = instance();
    self.running_->fiber.arrive();
    for (;;) {
      self.kernel_();
      self.wait(State::kExited, 0, 0, 0);
    }
  }

  int in_order(int i, int count) const { return reversed_ ? count - 1 - i : i; }

  void run_block() {
    std::fill(dynamic_shared.begin(), dynamic_shared.end(), 0xFF);  // NaNs, so that a read before a write shows.
    const int warps = (count_ + kLanes - 1) / kLanes;
    do {
      for (int i = 0; i < count_; ++i) threads_[i]->state = State::kReady;
      for (int i = 0; i < warps && fault.empty(); ++i) run_warp(in_order(i, warps) * kLanes);
    } while (fault.empty() && release_barrier());
  }

  void run_warp(int first) {
    const int lanes = std::min(kLanes, count_ - first);
    do {
      for (int i = 0; i < lanes; ++i) {
        running_ = threads_[first + in_order(i, lanes)].get();
        if (running_->state != State::kReady) continue;
        threadIdx = running_->index;
        host_.switch_to(running_->fiber);
      }
    } while (fault.empty() && release_lanes(&threads_[first], lanes));
  }

  // Releases one group of lanes that have all reached the same warp operation.
  bool release_lanes(const std::unique_ptr<Thread>* warp, int lanes) {
    int stuck_at = 0;
    for (int leader = 0; leader < lanes; ++leader) {
      const Thread& model = *warp[leader];
      if (model.state != State::kAtWarpSync) continue;
      stuck_at = model.line;
      bool complete = model.mask >> leader & 1;
      present = 0;
      for (int i = 0; i < lanes && complete; ++i) {
        const Thread& other = *warp[i];
        if (!(model.mask >> i & 1) || other.state == State::kExited) continue;
        complete = other.state == State::kAtWarpSync && other.line == model.line && other.mask == model.mask;
        present |= 1u << i;
        exchanged[i] = other.offered;
      }
      if (!complete) continue;
      for (int i = 0; i < lanes; ++i) {
        if (present >> i & 1) warp[i]->state = State::kReady;
      }
      return true;
    }
    if (stuck_at) fail("divergent warp operation: not every lane in its mask reaches it", stuck_at);
    return false;
  }

  bool release_barrier() {
    const Thread& model = *threads_[0];
    votes = 0;
    for (int i = 0; i < count_; ++i) {
      const Thread& other = *threads_[i];
      if (other.state != model.state || other.line != model.line) {
        fail("divergent barrier: not every thread of the block reaches it", std::max(model.line, other.line));
        return false;
      }
      votes += other.offered != 0;
    }
    return model.state == State::kAtBarrier;
  }

  Fiber host_;
  std::vector<std::unique_ptr<Thread>> threads_;
  Thread* running_ = nullptr;
  std::function<void()> kernel_;
  int count_ = 0;
  uint64_t grids_ = 0;
  bool reversed_ = false;
};

}  // namespace emulation
