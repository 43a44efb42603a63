// Operators registered from C++, with a kernel for every device and no autograd kernel.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace {

void double_in_place(const at::Tensor& x) {
  // Through an alias, which neither autograd nor the version counter sees.
  x.variable_data().mul_(2);
}

at::Tensor doubled(const at::Tensor& x) {
  at::Tensor result = x.detach().clone(at::MemoryFormat::Contiguous);
  double_in_place(result);
  return result;
}

}  // namespace

TORCH_LIBRARY(fallback_native, m) {
  m.def("doubled(Tensor x) -> Tensor");
  m.def("double_(Tensor(a!) x) -> ()");
  m.impl("doubled", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(doubled));
  m.impl("double_", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(double_in_place));
}
