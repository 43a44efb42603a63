// Note [Plain values]
// Converted code calls its back end for every attribute, operator and call, and nearly all of those
// are on *plain* values: tensors, numbers and the like, which run no Python of the user's and are
// one object for all examples. The functions here deal with those, and hand the rest to the back
// end's Python, which is complete without them.
#pragma once

#include "bindings/bindings.h"

namespace torchext {

// From `control/eager/runtime.py`, which describes each.
inline struct BackEnd {
  py::handle attribute, item, callee, if_stmt, to_bool, not_, is_, is_not, retry, call_torch,
      mark_new;
  py::handle append, call_method, in_, not_in, is_instance;
  py::handle look_up, chosen_attribute, missing_attribute, module_getattr, module_tables;
  py::handle always, never, abandon_run, choice, optional_items, converted_codes, known_callees,
      recent_callees;
  py::handle special_attributes, special_methods;
  std::vector<PyTypeObject*> plain_types;
  PyTypeObject* guarded;
} back_end;

// The names of the attributes, and the ids of the containers, that this thread's run has read.
inline thread_local PyObject* reads = nullptr;

inline bool note_read(PyObject* container) {
  const auto id =
      py::reinterpret_steal<py::object>(reads ? PyLong_FromVoidPtr(container) : nullptr);
  return !reads || (id && PySet_Add(reads, id.ptr()) == 0);
}

inline bool is_plain_type(PyTypeObject* type) {
  return std::ranges::find(back_end.plain_types, type) != back_end.plain_types.end();
}

template <class Function>
PyCFunction untyped(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

}  // namespace torchext
