// What Python may ask about a tensor's layers.
#include "bindings/bindings.h"
#include "transforms/ops/call.h"
#include "transforms/value/layers.h"
#include "transforms/vmap/subscript.h"

namespace torchext {

void bind_wrappers(py::module_& m) {
  m.def("level_of", [](const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor);
    return wrapper ? wrapper->level() : nullptr;
  });
  m.def("innermost", raising([](const Tensor& tensor) { return innermost(tensor); }));
  m.def("without_ended_levels", raising([](Tensor tensor) {
          drop_ended_levels(tensor, current_frame());
          return tensor;
        }));
  m.def("tangent_of", raising([](const Tensor& tensor) { return tensor._fw_grad(/*level=*/0); }));
  m.def("derivatives_of", raising([](const std::vector<Tensor>& tensors) {
          bool reverse = false, forward = false;
          for (const Tensor& tensor : tensors) {
            reverse = reverse || may_need_gradient(tensor);
            forward = forward || any_layer(tensor, has_tangent);
          }
          return std::pair(reverse, forward);
        }));
  py::class_<Layers>(m, "Layers", py::module_local())
      .def(py::init<const Tensor&>())
      .def("around", raising([](Layers& self, const Tensor& data) { return self.around(data); }));

  m.def("is_per_example_integer", raising(is_per_example_integer));
  m.def("agreed_integer", raising(agreed_integer));
  m.def("gather_for_view", raising(gather_for_view));
}

}  // namespace torchext
