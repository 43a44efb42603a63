// The thread's stack of levels, the scopes that Python opens on it, and the shortcuts' switches.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/forward_grad.h>

#include "bindings/bindings.h"
#include "core/carried.h"
#include "transforms/autograd/adapted_hooks.h"
#include "transforms/autograd/captures.h"
#include "transforms/autograd/kernels.h"
#include "transforms/call.h"
#include "transforms/value/run.h"
#include "transforms/vmap/deferral.h"

namespace torchext {
namespace {

// A Python object for each thread, which follows a backward pass onto autograd's threads.
class CarriedObject {
 public:
  explicit CarriedObject(const std::string& key) : carried_(key.c_str()) {}

  py::object get() const {
    const auto* held = carried_.get();
    return held ? py::reinterpret_borrow<py::object>(held->get()) : py::none();
  }

  void set(py::object value) const {
    // The last holder may be one of autograd's threads, or a thread that outlives Python.
    const auto release = [](PyObject* object) {
      if (Py_IsInitialized()) {
        py::gil_scoped_acquire gil;
        Py_DECREF(object);
      }
    };
    carried_.set(value.is_none()
                     ? std::nullopt
                     : std::optional(std::shared_ptr<PyObject>(value.release().ptr(), release)));
  }

 private:
  const Carried<std::shared_ptr<PyObject>> carried_;
};

PyObject* get_or_make(PyObject* state, PyObject*) {
  void* carried = PyCapsule_GetPointer(PyTuple_GET_ITEM(state, 0), nullptr);
  py::object found = static_cast<CarriedObject*>(carried)->get();
  return found.is_none() ? PyObject_CallNoArgs(PyTuple_GET_ITEM(state, 1)) : found.release().ptr();
}

void bind_frames(py::module_& m) {
  py::class_<Frame, FramePtr>(m, "Frame", py::module_local())
      .def_readonly("level", &Frame::level)
      .def_readonly("parent", &Frame::parent)
      .def_readonly("grad_mode", &Frame::grad_mode)
      .def_readonly("fw_grad_mode", &Frame::fw_grad_mode);
  m.def("current_frame", [] { return share(current_frame()); });
  m.def("frame_of", [](const Level& level) { return share(frame_of(level)); });
  m.def("run_in_frame", raising([](Frame* frame, py::object function, py::tuple args) {
          return call_inside([&](auto&& body) { run_in_frame(share(frame), body); }, function,
                             args);
        }));
}

void bind_scopes(py::module_& m) {
  py::enum_<Deferral>(m, "Deferral", py::module_local())
      .value("none", Deferral::kNone)
      .value("where_large", Deferral::kWhereLarge)
      .value("all", Deferral::kAll);
  m.def("run_deferring", raising([](Deferral deferral, py::object function) {
          py::object result;
          run_deferring(deferral, [&] { result = function(); });
          return result;
        }));
  m.def("run_with_adapted_hooks", raising([](py::object function) {
          const AdaptedHooks hooks(*current_frame());
          return function();
        }));
  m.def("run_without_autograd", raising([](py::object function) {
          py::object result;
          AutogradCall::run_without_autograd([&] { result = function(); });
          return result;
        }));
  // See Note [Captured tensors]. The first returns the result, and what the forward has captured.
  m.def("watch_forward", raising([](py::object function, const std::vector<Tensor>& inputs) {
          ForwardWatch watch(inputs);
          const py::object result = function();
          return py::make_tuple(result, watch.captured);
        }));
  m.def("watch_backward",
        raising([](py::object function, const Level& level, std::string name, bool has_captured) {
          BackwardWatch watch(level, std::move(name), has_captured);
          return function();
        }));
  // Whatever tells one state of this thread's dispatcher from another.
  m.def("thread_modes", [] {
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    return std::tuple(c10::GradMode::is_enabled(),
                      static_cast<int>(c10::get_default_dtype_as_scalartype()),
                      keys.included_.raw_repr(), keys.excluded_.raw_repr(),
                      at::impl::PythonTorchFunctionTLS::stack_len(),
                      c10::impl::TorchDispatchModeTLS::stack_len());
  });
  m.def("saved_tensor_hook_count",
        [] { return at::SavedTensorDefaultHooks::get_tls_state().stack.size(); });
  py::class_<CarriedObject>(m, "Carried", py::module_local())
      .def(py::init<const std::string&>())
      .def("get", &CarriedObject::get)
      .def("set", &CarriedObject::set)
      // A function that gives the object, or else `otherwise()`, at a fraction of a method's cost.
      .def("getter", [](const CarriedObject& self, py::object otherwise) {
        static PyMethodDef get{"get", get_or_make, METH_NOARGS};
        const py::tuple state = py::make_tuple(py::capsule(new CarriedObject(self)), otherwise);
        return steal_or_throw(PyCFunction_New(&get, state.ptr()));
      });
}

void bind_shortcuts(py::module_& m) {
  py::enum_<Shortcut>(m, "Shortcut", py::module_local())
      .value("plain_pointwise", Shortcut::kPlainPointwise)
      .value("unobserved", Shortcut::kUnobserved)
      .value("scratch_views", Shortcut::kScratchViews)
      .value("lazy_zeros", Shortcut::kLazyZeros)
      .value("whole_linear", Shortcut::kWholeLinear)
      .value("deferral", Shortcut::kDeferral)
      .value("unfolding", Shortcut::kUnfolding)
      .value("channels_last", Shortcut::kChannelsLast)
      .value("widening", Shortcut::kWidening)
      .value("transposed_product", Shortcut::kTransposedProduct)
      .value("member_chunks", Shortcut::kMemberChunks)
      .value("stacked_step", Shortcut::kStackedStep)
      .value("lstm_backward", Shortcut::kLstmBackward)
      .value("functional_call", Shortcut::kFunctionalCall)
      .value("flat_call", Shortcut::kFlatCall)
      .value("copied_rows", Shortcut::kCopiedRows)
      .value("wide_products", Shortcut::kWideProducts)
      .value("attention_blocks", Shortcut::kAttentionBlocks)
      .value("plain_values", Shortcut::kPlainValues);
  py::enum_<Taken>(m, "Taken", py::module_local())
      .value("if_it_pays", Taken::kIfItPays)
      .value("never", Taken::kNever)
      .value("always", Taken::kAlways);
  m.def("takes", takes, py::arg("shortcut"), py::arg("pays") = true);
  m.def("shrink_limits", [](int64_t most) { return shrunk_limit.exchange(most); });
  m.def("most_expert_groups", [](bool on_cuda) {
    return shrunk_limit ? shrunk_limit.load() : on_cuda ? kMostExpertGroups : INT32_MAX;
  });
  m.def("set_taken", [](Shortcut shortcut, Taken taken) {
    return shortcut_settings.at(static_cast<int>(shortcut)).exchange(taken);
  });
}

// torch has one dual level for the whole process, so all our levels and threads share it. In
// Python, a `KeyboardInterrupt` could come between opening it and being ready to close it.
py::object run_in_dual_level(py::handle forward_ad, py::object function) {
  // Guarded by the GIL.
  static int users = 0;
  static std::optional<uint64_t> opened;
  if (forward_ad.attr("_current_level").cast<int>() < 0) {
    opened = torch::autograd::ForwardADLevel::get_next_idx();
    forward_ad.attr("_current_level") = *opened;
  }
  ++users;
  const auto leave = [&] {
    if (--users == 0 && opened) {
      forward_ad.attr("_current_level") = -1;
      torch::autograd::ForwardADLevel::release_idx(*std::exchange(opened, std::nullopt));
    }
  };
  py::object result;
  try {
    result = function();
  } catch (...) {
    leave();
    throw;
  }
  leave();
  return result;
}

}  // namespace

void bind_thread(py::module_& m) {
  m.def("run_in_dual_level", raising(run_in_dual_level));
  bind_frames(m);
  bind_scopes(m);
  bind_shortcuts(m);
}

}  // namespace torchext
