// A stack of its own for each emulated thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif
#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulation {

class Fiber {
 public:
  Fiber() = default;  // The caller's own stack.

  // `entry` must call `arrive` first, and never return.
  explicit Fiber(void (*entry)()) : memory_(new char[kStackBytes]), bottom_(memory_.get()), size_(kStackBytes) {
#ifdef __x86_64__
    context_ = {(uintptr_t(bottom_) + size_) / 16 * 16 - 24, 0, uintptr_t(entry)};  // Aligned as after a call.
#else
    getcontext(&context_);
    context_.uc_stack = {memory_.get(), 0, size_};
    makecontext(&context_, entry, 0);
#endif
  }

  // Suspends this fiber, which is the running one.
  void switch_to(Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
    previous_ = this;
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
#endif
    swap(&context_, &next.context_);
    arrive();
  }

  void arrive() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(fake_stack_, &previous_->bottom_, &previous_->size_);
#endif
  }

 private:
  static constexpr size_t kStackBytes = 64 * 1024 + 320;  // The odd size spreads the stacks over the cache's sets.

#ifdef __x86_64__
  struct Context {
    uintptr_t stack, frame, next_instruction;
  };

  // swapcontext would make a system call, and cost fifty times as much.
  __attribute__((noipa)) static void swap(Context* from, Context* to) {
    asm volatile(
        "leaq 1f(%%rip), %%rax\n movq %%rsp, (%0)\n movq %%rbp, 8(%0)\n movq %%rax, 16(%0)\n"
        "movq (%1), %%rsp\n movq 8(%1), %%rbp\n jmpq *16(%1)\n 1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "r12", "r13", "r14", "r15", "memory", "cc");
  }
#else
  using Context = ucontext_t;
  static void swap(Context* from, Context* to) { swapcontext(from, to); }
#endif

  Context context_{};
  std::unique_ptr<char[]> memory_;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
#ifdef __SANITIZE_ADDRESS__
  void* fake_stack_ = nullptr;
  static inline Fiber* previous_ = nullptr;
#endif
};

}  // namespace emulation
