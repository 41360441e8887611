// `torch.autocast` for the device, on the operators that torch lists for CUDA.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "ordering.h"

namespace sim {

enum class Cast { kLower, kFloat, kFloatResult, kWidest };

template <Cast kCast>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  using at::autocast::cached_cast;
  c10::impl::ExcludeDispatchKeyGuard off(c10::DispatchKey::AutocastPrivateUse1);
  const auto& formals = op.schema().arguments();
  auto arguments = stack->end() - formals.size();
  auto dtype = kCast == Cast::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kDeviceType);
  for (size_t index = 0; kCast == Cast::kWidest && index < formals.size(); ++index) {
    if (arguments[index].isTensor()) dtype = at::autocast::prioritize(dtype, arguments[index].toTensor(), kDeviceType);
  }
  for (size_t index = 0; index < formals.size(); ++index) {
    c10::IValue& value = arguments[index];
    if (kCast == Cast::kFloatResult) {
      bool unset = formals[index].name() == "dtype" && value.isNone();
      if (unset && at::autocast::is_eligible(arguments[0].toTensor(), kDeviceType)) value = at::kFloat;
    } else if (value.isTensor()) {
      value = cached_cast(dtype, value.toTensor(), kDeviceType);
    } else if (value.isTensorList()) {
      value = cached_cast(dtype, at::TensorList(value.toTensorVector()), kDeviceType);
    }
  }
  op.callBoxed(stack);
}

template <Cast kCast>
void cast_in(torch::Library& library, const std::string& name, const std::string& overload) {
  auto full_name = overload.empty() ? name : name + "." + overload;
  library.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<autocast<kCast>>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
#define LOWER(name, ...) cast_in<Cast::kLower>(library, #name, "" #__VA_ARGS__);
#define FLOAT(name, ...) cast_in<Cast::kFloat>(library, #name, "" #__VA_ARGS__);
#define FLOAT_RESULT(name, ...) cast_in<Cast::kFloatResult>(library, #name, "" #__VA_ARGS__);
#define WIDEST(name, ...) cast_in<Cast::kWidest>(library, #name, "" #__VA_ARGS__);
  AT_FORALL_LOWER_PRECISION_FP(LOWER)
  AT_FORALL_FP32(FLOAT)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT_RESULT)
  AT_FORALL_PROMOTE(WIDEST)
}

}  // namespace sim
