// A C++ Function that is called directly.
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace example {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Cube : torch::autograd::Function<Cube> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x) {
    ctx->save_for_backward({x});
    return x.pow(3);
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    return {grads[0].mul(ctx->get_saved_variables()[0].square()).mul(3)};
  }
};

}  // namespace example

// A composite's kernel runs on the wrappers, as a function that Python called would.
TORCH_LIBRARY(torchext_native_function, m) {
  m.def("cube", [](const at::Tensor& x) { return example::Cube::apply(x); });
}
