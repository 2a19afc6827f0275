// An operator on a device: CUDA's rules are checked, and then the CPU's kernel runs on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <span>

#include "devices.h"

namespace fake_gpu {

using at::Tensor, c10::IValue, torch::jit::Stack;

// Their results, or the sizes of those, have to reach the host.
inline const std::set<std::string> kWaiting{
    "aten::_local_scalar_dense", "aten::equal",   "aten::nonzero",  "aten::masked_select", "aten::repeat_interleave",
    "aten::unique_consecutive",  "aten::_unique", "aten::_unique2", "aten::unique_dim",    "aten::bincount",
    "aten::_linalg_eigh",        "aten::_linalg_svd"};
// These take their indices from the host too, and count the entries of a mask there.
inline const std::set<std::string> kIndexing{"aten::index", "aten::_index_put_impl_"};

// Replaces each tensor in an argument or a result.
template <typename Function>
void map_tensors(IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> mapped;
    for (const Tensor& tensor : value.toTensorVector()) mapped.push_back(function(tensor));
    value = mapped;
  } else if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> mapped;
    for (const auto& tensor : value.toOptionalTensorVector()) mapped.push_back(tensor ? function(*tensor) : tensor);
    value = mapped;
  }
}

// The tensors of one call as the CPU's kernel sees them, and the way back.
class HostViews {
 public:
  Tensor view(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    // Tensors that share a storage must go on sharing one, for the kernels' checks of overlap.
    auto [shared, is_new] = storages_.try_emplace(tensor.storage().unsafeGetStorageImpl());
    if (is_new) shared->second = seen_from_host(tensor.storage());
    return pairs_.emplace_back(tensor, tensor_over(shared->second, tensor)).second;
  }

  // A kernel may resize its `out=` arguments.
  void follow_resizes() {
    for (auto& [tensor, view] : pairs_) {
      if (tensor.storage().data() != view.storage().data()) {
        tensor.storage().set_data_ptr_noswap(move_to_device(view.storage(), tensor.get_device()));
        tensor.storage().set_nbytes(view.storage().nbytes());
      }
      if (tensor.sizes() != view.sizes() || tensor.strides() != view.strides())
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
    }
  }

  Tensor result_on(DeviceIndex device, const Tensor& result) const {
    if (!result.defined()) return result;
    for (auto& [tensor, view] : pairs_)
      if (view.is_same(result)) return tensor;
    for (auto& [tensor, view] : pairs_)
      if (view.is_alias_of(result)) return tensor_over(tensor.storage(), result);
    const c10::Storage& fresh = result.storage();
    return tensor_over({c10::Storage::use_byte_size_t(), fresh.nbytes(), move_to_device(fresh, device),
                        &device_allocator, /*resizable=*/true},
                       result);
  }

 private:
  std::map<c10::StorageImpl*, c10::Storage> storages_;
  std::vector<std::pair<Tensor, Tensor>> pairs_;
};

// Where a call runs, and whether the host has to wait for it. It refuses arguments that CUDA would refuse.
struct Placement {
  std::optional<Device> device;
  std::optional<at::Generator> generator;
  bool waits;

  Placement(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> arguments) : waits(kWaiting.count(schema.name())) {
    const std::string& name = schema.name();
    for (size_t at = 0; at < arguments.size(); ++at) {
      IValue argument = arguments[at];
      const c10::AliasInfo* alias = schema.arguments()[at].alias_info();
      bool is_written = alias && alias->isWrite(), is_index = at == 1 && kIndexing.count(name);
      if (argument.isDevice()) meet(name, {c10::kCUDA, resolved(argument.toDevice().index())});
      if (argument.isGenerator()) generator = argument.toGenerator();
      map_tensors(argument, [&](const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        if (is_index) waits |= tensor.is_cpu() || tensor.scalar_type() == c10::kBool;
        bool may_be_on_host = is_index || (tensor.dim() == 0 && !is_written);
        if (tensor.is_cuda() || !may_be_on_host) meet(name, tensor.device());
        return tensor;
      });
    }
    TORCH_CHECK(!generator || generator->device().is_cuda(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
  }

  void meet(const std::string& name, Device other) {
    TORCH_CHECK(!device || device == other, name, ": Expected all tensors to be on the same device, but found ",
                *device, " and ", other);
    device = other;
  }
};

inline void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  size_t first = stack->size() - schema.arguments().size();
  Placement placement(schema, c10::ArrayRef(*stack).slice(first));
  DeviceIndex device = placement.device->index();
  ++launches;
  if (placement.waits) synchronize(schema.name());

  HostViews views;
  for (IValue& argument : std::span(*stack).subspan(first)) {
    if (argument.isDevice()) argument = Device(c10::kCPU);
    if (argument.isGenerator()) argument = IValue();
    map_tensors(argument, [&](const Tensor& tensor) { return views.view(tensor); });
  }
  {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    std::optional<BorrowedRandomness> randomness;
    if (placement.generator) randomness.emplace(*placement.generator->get<at::CPUGeneratorImpl>());
    else if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace(*default_generators[device]);
    op.callBoxed(stack);
  }
  views.follow_resizes();
  for (IValue& result : std::span(*stack).subspan(first))
    map_tensors(result, [&](const Tensor& tensor) { return views.result_on(device, tensor); });
}

// Copies are the only work between devices. The host waits for its own, unless they are non-blocking; and even then for
// one into memory that is not pinned.
inline void copy_uncounted(const Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.numel() == 0) return;
  bool is_late = non_blocking && target.is_cpu() && PinnedAllocator::holds(target.storage().data()) &&
                 target.is_non_overlapping_and_dense();
  if (target.is_cpu() ? !is_late : source.is_cpu() && !non_blocking) synchronize("aten::copy_");
  if (source.is_cpu()) late_copies.land_in(source.storage());
  HostViews views;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  views.view(target).copy_(views.view(source));
  if (is_late) late_copies.delay(target);
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  ++launches;
  copy_uncounted(target, source, non_blocking);
  return target;
}

inline void copy_each(at::TensorList targets, at::TensorList sources, bool non_blocking) {
  TORCH_CHECK(targets.size() == sources.size(), "Tensor lists must have the same number of tensors");
  ++launches;
  for (size_t at = 0; at < targets.size(); ++at) copy_uncounted(targets[at], sources[at], non_blocking);
}

// A foreach operator takes tensors of several devices, but then runs on one tensor at a time.
inline void run_foreach(const c10::OperatorHandle& op, Stack* stack) {
  std::set<DeviceIndex> devices;
  for (const IValue& argument : torch::jit::last(*stack, op.schema().arguments().size()))
    if (argument.isTensorList())
      for (const Tensor& tensor : argument.toTensorVector()) devices.insert(tensor.get_device());
  if (devices.size() > 1) op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  else run_on_host(op, stack);
}

// A view only describes memory, so the CPU's kernel can take the device's tensor.
inline void run_view(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

}  // namespace fake_gpu
