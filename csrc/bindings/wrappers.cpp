// What Python may ask about a tensor's layers.
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/bindings.h"
#include "transforms/autograd/graph_inputs.h"
#include "transforms/autograd/outside_graph.h"
#include "transforms/call.h"
#include "transforms/functionalize/level.h"
#include "transforms/value/layers.h"
#include "transforms/value/memory.h"
#include "transforms/vmap/subscript.h"

namespace torchext {
namespace {

// Replaces each tensor in `results` by a copy, if it shares memory with itself, with an earlier one
// or with one of `others`. Both may hold other things too.
void unshare(py::list results, const py::iterable& others) {
  ska::flat_hash_set<const void*> taken;
  for (const py::handle other : others) {
    if (THPVariable_Check(other.ptr())) {
      taken.insert(memory_identity(THPVariable_Unpack(other.ptr())));
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const py::object result = results[i];
    if (THPVariable_Check(result.ptr())) {
      const Tensor& tensor = THPVariable_Unpack(result.ptr());
      if (!taken.insert(memory_identity(tensor)).second || may_overlap_itself(tensor)) {
        results[i] = result.attr("clone")();
      }
    }
  }
}

// In any example, open or not. Infinities of both signs count too.
bool has_nan(const std::vector<Tensor>& tensors) {
  const c10::AutoGradMode not_recording(false);
  Tensor total;
  for (const Tensor& tensor : tensors) {
    const Tensor plain = innermost(tensor);
    Descend below_all;
    total = total.defined() ? total.add(plain.sum().to(total.device())) : plain.sum();
  }
  Descend below_all;
  const c10::complex<double> sum = total.defined() ? total.item().toComplexDouble() : 0;
  return std::isnan(sum.real()) || std::isnan(sum.imag());
}

}  // namespace

void bind_wrappers(py::module_& m) {
  m.def("level_of", [](const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor);
    return wrapper ? wrapper->level() : nullptr;
  });
  m.def("is_fresh", [](const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor);
    return wrapper && wrapper->fresh;
  });
  // The innermost level at which `tensor` is per example, or None.
  m.def("mapping_level", [](const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor);
    while (wrapper && !wrapper->batched()) {
      wrapper = Wrapper::of(wrapper->inner());
    }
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
  m.def("unshare", raising(unshare));
  m.def("memory_identity", raising([](const Tensor& tensor) {
          return reinterpret_cast<uintptr_t>(memory_identity(tensor));
        }));
  m.def("has_nan", raising(has_nan));
  m.def("leaves_behind", raising(leaves_behind));
  m.def("graph_inputs", raising(graph_inputs));
  m.def("cut_at_inputs", raising(cut_at_inputs));
  m.def("check_history", raising([](FunctionalizeLevel& level, const Tensor& tensor) {
          level.check_history(tensor);
        }));
  py::class_<Layers>(m, "Layers", py::module_local())
      .def(py::init<const Tensor&>())
      .def("around", raising([](Layers& self, const Tensor& data) { return self.around(data); }));

  m.def("is_per_example_integer", raising(is_per_example_integer));
  m.def("agreed_integer", raising(agreed_integer));
  m.def("gather_for_view", raising(gather_for_view));
}

}  // namespace torchext
