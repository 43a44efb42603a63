// The C++ half of Note [Subclasses].
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/bindings.h"
#include "core/keys.h"
#include "transforms/value/host.h"
#include "transforms/value/wrapper.h"

namespace torchext {
namespace {

// Set once, with the GIL.
py::handle python_imitate, python_dispatch, torchs_dispatch;

void imitate(py::handle source, std::optional<int64_t> dim, const Tensor& wrapped) {
  const auto make = [&](py::type kind) {
    py::object made =
        steal_or_throw(THPVariable_Wrap(wrapped, reinterpret_cast<PyTypeObject*>(kind.ptr())));
    // The class is not to get the wrapper's operators, and may just have asked for them.
    Wrapper& wrapper = static_cast<Wrapper&>(*wrapped.unsafeGetTensorImpl());
    wrapper.rebind(wrapper.value(), wrapper.batched());
    return made;
  };
  python_imitate(source, dim, py::cpp_function(make));
}

// Stands for `Tensor.__torch_dispatch__`. Inside a subclass's or a mode's, torch has switched our
// keys off, and asks any wrapper that it meets for this attribute.
struct DispatchOfWrappers {
  py::handle get(py::handle tensor, py::handle /*type*/) const {
    const bool ours = c10::impl::tls_is_dispatch_key_excluded(keys::kFront) &&
                      THPVariable_Check(tensor.ptr()) &&
                      Wrapper::of(THPVariable_Unpack(tensor.ptr()));
    return ours ? python_dispatch : torchs_dispatch;
  }
};

// One example's plain tensor, for code that no level can follow.
Tensor lend(Tensor tensor) {
  int batch_dimensions = 0;
  while (Wrapper* wrapper = Wrapper::of(tensor)) {
    wrapper->level()->will_lend_memory(*wrapper);
    batch_dimensions += wrapper->batched();
    tensor = wrapper->inner();
  }
  // Each has size 1, or the level would have split.
  for (; batch_dimensions > 0; --batch_dimensions) {
    tensor = tensor.select(0, 0);
  }
  return tensor;
}

}  // namespace

py::object with_class_of(py::handle source, std::optional<int64_t> dim, const Tensor& wrapper) {
  if (C10_UNLIKELY(!THPVariable_CheckExact(source.ptr())) && !holds_python_subclass(wrapper)) {
    imitate(source, dim, wrapper);
  }
  return py::cast(wrapper);
}

void bind_subclasses(py::module_& m) {
  m.def("connect_subclasses", [](py::object imitator) {
    python_imitate = keep(std::move(imitator));
    host().give_class = [](const Tensor& wrapped) {
      py::gil_scoped_acquire gil;
      const Wrapper& wrapper = *Wrapper::of(wrapped);
      const auto dim = wrapper.batched() ? std::optional<int64_t>(0) : std::nullopt;
      imitate(py::cast(wrapper.inner()), dim, wrapped);
    };
  });
  py::class_<DispatchOfWrappers>(m, "DispatchOfWrappers", py::module_local())
      .def(py::init([](py::object ours, py::object torchs) {
        python_dispatch = keep(std::move(ours));
        torchs_dispatch = keep(std::move(torchs));
        return DispatchOfWrappers();
      }))
      .def("__get__", &DispatchOfWrappers::get, py::arg("tensor").none(),
           py::arg("type") = py::none());
  m.def("lend", raising(lend));
}

}  // namespace torchext
