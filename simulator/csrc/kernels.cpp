// The device's operators: torch's CPU kernels, run on device memory under a GPU's rules.
#include "kernels.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/hash.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <cstring>

#include "memory.h"

namespace sim {
namespace {

using at::Tensor;
using std::optional;

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Memory

Tensor empty(c10::IntArrayRef shape, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<c10::Device> device, optional<bool> pinned, optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &device_allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<c10::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &device_allocator(), kKeys, c10::dtype_or_default(dtype));
}

void set_geometry(const Tensor& tensor, c10::IntArrayRef shape, c10::IntArrayRef strides, int64_t offset) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  size_t needed = at::detail::computeStorageNbytes(shape, strides, tensor.itemsize(), offset);
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

const Tensor& resize(const Tensor& tensor, c10::IntArrayRef shape, optional<c10::MemoryFormat> format) {
  if (tensor.sizes() != shape) set_geometry(tensor, shape, c10::contiguous_strides(shape), tensor.storage_offset());
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef shape,
                    c10::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  auto contiguous = c10::contiguous_strides(shape);
  set_geometry(tensor, shape, strides.data() ? strides : contiguous, offset);
  return tensor;
}

Tensor& set_empty(Tensor& tensor) { return tensor.set_(tensor.new_empty({0})); }

void record_stream(Tensor& tensor, c10::Stream stream) {
  device_allocator().recordStream(tensor.storage().data_ptr(), stream);
}

// As between the CPU and CUDA, `module.to` then keeps each Parameter object, and so its ties.
bool can_swap_data(const Tensor& tensor, const Tensor& other) {
  auto dense = [](const Tensor& t) {
    return (t.is_cpu() || t.is_privateuseone()) && t.layout() == c10::kStrided &&
           !t.key_set().has(c10::DispatchKey::Python);
  };
  return (dense(tensor) && dense(other)) ||
         tensor.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set());
}

// A device tensor on `storage`, laid out like `model`.
Tensor on_storage(c10::Storage storage, const Tensor& model) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kKeys, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// Copies

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  c10::Stream stream = current_stream((to.is_cpu() ? from : to).get_device());
  if (!to.numel()) return to;
  if (to.is_cpu()) to.mutable_data_ptr();  // as CUDA's copy does, which ends copy-on-write
  finish_transfers(clock_of(stream));
  if (from.is_cpu() || to.is_cpu()) {
    const Tensor& host = to.is_cpu() ? to : from;
    std::string cause = to.is_cpu() ? "copy to the host" : "copy to the device";
    // Other memory is staged through the driver's buffer. That may stall, but promises no order.
    bool direct = is_pinned(host.const_data_ptr()) && host.is_non_overlapping_and_dense();
    {
      Lock lock;
      if (to.is_cpu()) timeline.note_read_back(cause);
      for (auto* observer : timeline.observers) {
        observer->copies.emplace_back(cause, std::max(from.nbytes(), to.nbytes()), timeline.streams[key_of(stream)].name);
      }
      if (non_blocking && !direct && from.is_cpu()) timeline.note_wait(cause + " from pageable memory");
      Kernel kernel(stream, "aten::copy_");
      kernel.reads(from);
      kernel.writes(to);
    }
    if (!non_blocking || (!direct && to.is_cpu())) host_waits_for(clock_of(stream), cause);
  } else {
    finish_transfers(clock_of(current_stream(from.get_device())));
    Lock lock;
    // Between two devices, torch orders the copy with the current stream of each.
    StreamKey ours = key_of(stream), theirs = key_of(current_stream(from.get_device()));
    timeline.before(ours).join(timeline.before(theirs));
    Kernel kernel(stream, "aten::copy_");
    kernel.reads(from);
    kernel.writes(to);
    timeline.before(theirs).join(timeline.before(ours));
  }
  at::RecordFunctionGuard unobserved(false);
  host_alias(to).copy_(host_alias(from));
  return to;
}

// Every other operator

// Their result, or its shape, is a value that the host must wait for.
bool waits_for_values(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    auto indices = arguments[1].toListRef();
    bool fills = name != "aten::index" && arguments[2].toTensor().numel() == 1;
    return std::any_of(indices.begin(), indices.end(), [&](const c10::IValue& value) {
      if (!value.isTensor() || !value.toTensor().defined()) return false;
      return value.toTensor().is_cpu() || (value.toTensor().scalar_type() == c10::kBool && !fills);
    });
  }
  if (name == "aten::repeat_interleave") return arguments.back().isNone();
  if (name == "aten::_linalg_svd" || name == "aten::_linalg_eigh") return true;  // for the solver's status
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

at::Generator next_generator() {
  Lock lock;
  random_state.offset += 4;
  return at::detail::createCPUGenerator(c10::get_hash(random_state.seed, random_state.offset));
}

template <typename Function>
void map_tensors(c10::IValue& value, const Function& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList mapped(value.toList().elementType());
    for (c10::IValue item : value.toListRef()) {
      map_tensors(item, function);
      mapped.push_back(std::move(item));
    }
    value = std::move(mapped);
  }
}

// One call of an operator: its arguments as host tensors, and its results as device tensors.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack) : name_(op.schema().name()) {
    const auto& formals = op.schema().arguments();
    auto argument = stack.end() - formals.size();
    auto training = op.schema().argumentIndexWithName("training");
    bool updates_statistics = training && argument[*training].isBool() && argument[*training].toBool();
    for (const auto& formal : formals) {
      const auto* alias = formal.alias_info();
      Use use = !alias ? Use::kRead : alias->isWrite() ? Use::kWrite : Use::kView;
      // The schemas of batch norm do not say that it updates these.
      bool statistics = formal.name() == "running_mean" || formal.name() == "running_var";
      if (statistics && updates_statistics) use = Use::kWrite;
      bool indices = argument->isOptionalTensorList() || formal.name() == "lengths";
      map_tensors(*argument, [&](const Tensor& tensor) { return to_host(tensor, use, indices); });
      if (argument->isDevice()) {
        device_ = argument->toDevice();
        *argument = c10::Device(c10::kCPU);
      }
      if (argument->isNone() && formal.name() == "generator") *argument = next_generator();
      ++argument;
    }
  }

  c10::Device device() const { return device_.value_or(current_device()); }

  bool only_views() const {
    return std::all_of(arguments_.begin(), arguments_.end(), [](const auto& each) { return each.use == Use::kView; });
  }

  // The host's kernel has run. Give its results device memory, and check all that it touched.
  void finish(torch::jit::Stack& stack, size_t results) {
    c10::DeviceGuard guard(device());
    for (Argument& argument : arguments_) {
      if (argument.use == Use::kWrite) follow_resize(argument);
    }
    for (auto result = stack.end() - results; result != stack.end(); ++result) {
      map_tensors(*result, [&](const Tensor& tensor) { return to_device(tensor); });
    }
    Kernel kernel(current_stream(-1), name_);
    for (const auto& [tensor, _, use] : arguments_) {
      if (use == Use::kRead) kernel.reads(tensor);
      if (use == Use::kWrite) kernel.writes(tensor);
    }
  }

 private:
  enum class Use { kRead, kWrite, kView };

  struct Argument {
    Tensor device, host;
    Use use;
  };

  Tensor to_host(const Tensor& tensor, Use use, bool may_be_on_host) {
    bool scalar = tensor.dim() == 0 && use != Use::kWrite;
    if (tensor.is_cpu() && (scalar || may_be_on_host)) return tensor;
    TORCH_CHECK(tensor.is_privateuseone() && tensor.device() == device_.value_or(tensor.device()),
                "Expected all tensors to be on the same device, but ", name_, " got one on ", tensor.device());
    device_ = tensor.device();
    if (tensor.numel() && !tensor.storage().data() && use != Use::kView) {
      Kernel(current_stream(tensor.get_device()), name_).reads(tensor);  // raises, where a kernel would crash
    }
    // An empty `out` is for the kernel to resize.
    bool resizable = use == Use::kWrite && !tensor.numel();
    Tensor host = resizable ? Tensor(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type())) : host_alias(tensor);
    arguments_.push_back({tensor, host, use});
    return host;
  }

  static void follow_resize(const Argument& argument) {
    const auto& [tensor, host, _] = argument;
    if (tensor.sizes() == host.sizes() && (!host.numel() || tensor.strides() == host.strides())) return;
    bool moved = host.storage().data() != tensor.storage().data();
    set_geometry(tensor, host.sizes(), host.strides(), tensor.storage_offset());
    if (moved) host_alias(tensor).copy_(host);
  }

  Tensor to_device(const Tensor& result) {
    for (const Argument& argument : arguments_) {
      if (result.is_same(argument.host)) return argument.device;
    }
    for (const Argument& argument : arguments_) {
      if (result.is_alias_of(argument.host)) return on_storage(argument.device.storage(), result);
    }
    size_t nbytes = result.storage().nbytes();
    c10::Storage storage(c10::Storage::use_byte_size_t{}, nbytes, &device_allocator(), true);
    if (nbytes) std::memcpy(storage.mutable_data(), result.storage().data(), nbytes);
    arguments_.push_back({on_storage(std::move(storage), result), result, Use::kWrite});
    return arguments_.back().device;
  }

  const std::string& name_;
  optional<c10::Device> device_;
  std::vector<Argument> arguments_;
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  bool waits = waits_for_values(op, torch::jit::last(*stack, op.schema().arguments().size()));
  at::RecordFunctionGuard unobserved(false);
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Call call(op, *stack);
  c10::Stream stream = current_stream(call.device().index());
  if (!call.only_views()) finish_transfers(clock_of(stream));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.finish(*stack, op.schema().returns().size());
  if (waits) {
    host_waits_for(clock_of(stream), op.schema().name());
    Lock lock;
    timeline.note_read_back(op.schema().name());
  }
}

torch::CppFunction on_host() { return torch::CppFunction::makeFromBoxedFunction<run_on_host>(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(on_host()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_", set_empty);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
  library.impl("record_stream", record_stream);
  library.impl("_copy_from", copy);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("native_dropout", at::native::native_dropout_cpu);  // it draws with `bernoulli_`
  // For a device that it does not know, torch would take these apart or refuse them.
  for (auto* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, on_host());
  }
}

// torch would resolve these bits by a copy, and so come here again without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

}  // namespace
}  // namespace sim
