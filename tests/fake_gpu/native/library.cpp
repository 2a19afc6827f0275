// Registers the fake devices with a CPU build of torch, and gives Python its handles on them.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_softmax.h>
#include <torch/library.h>

#include "operators.h"

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, fake_gpu::Hooks)
}

namespace fake_gpu {

using c10::DispatchKey, std::optional, torch::CppFunction;

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

const std::set<std::string> kViews{"aten::as_strided",   "aten::view",      "aten::_reshape_alias", "aten::unfold",
                                   "aten::view_as_real", "aten::is_set_to", "aten::view_as_complex", "aten::set_",
                                   "aten::resize_"};

Tensor empty(at::IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<Device> device,
             optional<bool>, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, &device_allocator, c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// On CUDA, torch would ask one kernel to widen fp16 and take the softmax, which the CPU's cannot.
template <auto kernel>
Tensor widened_first(const Tensor& input, int64_t dim, optional<c10::ScalarType> dtype) {
  return kernel(input.to(dtype.value_or(input.scalar_type())), dim, /*half_to_float=*/false);
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) {
  library.impl("softmax.int", widened_first<at::_softmax>);
  library.impl("log_softmax.int", widened_first<at::_log_softmax>);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  std::set<std::string> done;
  auto implement = [&](const std::string& name, auto&& kernel) {
    if (done.insert(name).second) library.impl(name.c_str(), std::move(kernel));
  };
  implement("aten::empty.memory_format", TORCH_FN(empty));
  implement("aten::empty_strided", TORCH_FN(empty_strided));
  implement("aten::copy_", TORCH_FN(copy));
  implement("aten::_foreach_copy_", TORCH_FN(copy_each));
  implement("aten::softmax.int", TORCH_FN(widened_first<at::_softmax>));
  implement("aten::log_softmax.int", TORCH_FN(widened_first<at::_log_softmax>));
  implement("aten::record_stream", [](Tensor&, Stream) {});

  // The operators that are left out here are made of others, on a real GPU too.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& op : dispatcher.getAllOpNames()) {
    if (!op.name.starts_with("aten::")) continue;
    bool has_cpu_kernel = dispatcher.findOp(op)->hasKernelForDispatchKey(DispatchKey::CPU);
    if (kViews.count(op.name)) {
      if (has_cpu_kernel) implement(toString(op), CppFunction::makeFromBoxedFunction<&run_view>());
    } else if (op.name.starts_with("aten::_foreach_")) {
      implement(toString(op), CppFunction::makeFromBoxedFunction<&run_foreach>());
    } else if (has_cpu_kernel || op.name.starts_with("aten::convolution")) {
      implement(toString(op), CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}

TORCH_LIBRARY(fake_gpu, library) {
  library.def("launches", [] { return launches.load(); });
  library.def("syncs", [] { return syncs.load(); });
  library.def("count_launch", [] { ++launches; });
  library.def("set_sync_mode", [](int64_t mode) { sync_mode = mode; });
  library.def("set_device_count", [](int64_t count) { device_count = count; });
  library.def("bytes", [](int64_t device) { return usage[resolved(device)].bytes.load(); });
  library.def("peak_bytes", [](int64_t device) { return usage[resolved(device)].peak.load(); });
  library.def("reset_peak", [](int64_t device) { usage[resolved(device)].reset_peak(); });
  library.def("set_default_generator", [](at::Generator generator) {
    default_generators[generator.device().index()] = generator.get<at::CPUGeneratorImpl>();
  });
  library.def("seen_from_host", [](const Tensor& tensor) { return HostViews().view(tensor); });
  library.def("resize_storage", [](c10::Storage storage, int64_t bytes) {
    c10::DeviceGuard guard(storage.device());
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), bytes);
  });
}

}  // namespace fake_gpu
