#include "transforms/value/layers.h"

#include "core/arguments.h"

namespace torchext {

namespace autograd = torch::autograd::impl;

Layers::Layers(const Tensor& tensor) {
  // Hooks run inside autograd kernels, which may have switched tangents off.
  c10::AutoFwGradMode see_tangents(true);
  for (Tensor at = tensor; const Wrapper* wrapper = Wrapper::of(at);) {
    const Tensor value = wrapper->inner();
    layers_.push_back(
        {value.requires_grad() ? autograd::gradient_edge(value) : torch::autograd::Edge(),
         value._fw_grad(/*level=*/0), wrapper->level(), wrapper->batched(), wrapper->drawn,
         wrapper->subset});
    at = value;
  }
}

Tensor Layers::around(const Tensor& data) const {
  Tensor tensor = innermost(data);
  if (layers_.empty()) {
    return tensor;
  }
  {
    // Under a dispatch mode this calls the mode, whose own operators are no level's.
    Descend below_all;
    tensor = tensor.tensor_data();
  }
  for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) {
    if (layer->history.is_valid()) {
      autograd::set_gradient_edge(tensor, layer->history);
    }
    if (layer->tangent.defined()) {
      tensor._set_fw_grad(layer->tangent, /*level=*/0, /*is_inplace_op=*/false);
    }
    tensor = wrap_outsider(layer->level, tensor, layer->batched);
    Wrapper::of(tensor)->drawn = layer->drawn;
    Wrapper::of(tensor)->subset = layer->subset;
  }
  return tensor;
}

}  // namespace torchext
