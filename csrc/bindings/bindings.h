// Shared by the files of this folder, which alone includes pybind11.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "core/prelude.h"

namespace py = pybind11;

namespace torchext {

// Turns torch's errors and warnings into Python's.
template <class Function>
auto raising(Function function) {
  return torch::wrap_pybind_function(function);
}

// Takes the result of a call to Python's C API.
inline py::object steal_or_throw(PyObject* result) {
  if (!result) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

// Python objects that C++ keeps are never released: it may outlive the interpreter.
inline py::handle keep(py::object object) {
  return object.release();
}

// Calls `function(*args, **kwargs)` inside `scope`, which takes the body to run.
template <class Scope>
py::object call_inside(Scope&& scope, py::handle function, py::handle args,
                       py::handle kwargs = {}) {
  py::object result;
  scope([&] { result = steal_or_throw(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr())); });
  return result;
}

// `wrapper` for Python, with the class of `source`, which is mapped along `dim`.
py::object with_class_of(py::handle source, std::optional<int64_t> dim, const Tensor& wrapper);

void bind_callbacks(py::module_& m);
void bind_converted(py::module_& m);
void bind_hooks(py::module_& m);
void bind_kernels(py::module_& m);
void bind_levels(py::module_& m);
void bind_objects(py::module_& m);
void bind_subsets(py::module_& m);
void bind_subclasses(py::module_& m);
void bind_thread(py::module_& m);
void bind_wrappers(py::module_& m);

}  // namespace torchext
