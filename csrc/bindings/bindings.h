// Shared by the files of this folder, which alone includes pybind11.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "transforms/level.h"

namespace py = pybind11;

namespace torchext {

// pybind11 cannot hold an `intrusive_ptr`'s target by its own count.
struct PyFrame {
  FramePtr frame;
};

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

void bind_callbacks(py::module_& m);
void bind_function_hook(py::module_& m);
void bind_transforms(py::module_& m);

}  // namespace torchext
