// Looking into Python's objects for converted code, with no method of the user's run.
#include <unordered_set>

#include "bindings/converted.h"

namespace torchext {
namespace {

PyObject* on_class(PyObject*, PyObject* const* values, Py_ssize_t count) {
  if (count != 2 || !PyType_Check(values[0]) || !PyUnicode_Check(values[1])) {
    return PyErr_Format(PyExc_TypeError, "attribute name must be string");
  }
  PyObject* found = _PyType_Lookup(reinterpret_cast<PyTypeObject*>(values[0]), values[1]);
  return Py_NewRef(found ? found : Py_None);
}

PyObject* attributes_of(PyObject*, PyObject* value) {
  const bool has_dict = Py_TYPE(value)->tp_dictoffset && !PyType_Check(value);
  return has_dict ? PyObject_GenericGetDict(value, nullptr) : Py_NewRef(Py_None);
}

PyTypeObject* deque_type() {
  static const py::handle deque = keep(py::module_::import("collections").attr("deque"));
  return reinterpret_cast<PyTypeObject*>(deque.ptr());
}

// What a tuple, a list, a deque, a dict or a slice holds. Null for any other value.
py::object members_of(py::handle value) {
  PyObject* object = value.ptr();
  if (PyTuple_Check(object) || PyList_Check(object)) {
    return py::reinterpret_borrow<py::object>(value);
  }
  if (PyDict_Check(object)) {
    return steal_or_throw(PyDict_Values(object));
  }
  if (PySlice_Check(object)) {
    return py::make_tuple(value.attr("start"), value.attr("stop"), value.attr("step"));
  }
  const bool is_deque = PyObject_TypeCheck(object, deque_type());
  return is_deque ? py::list(steal_or_throw(deque_type()->tp_iter(object))) : py::object();
}

PyObject* is_ragged(PyObject*, PyObject* value) {
  HANDLE_TH_ERRORS
  py::object last;
  if (PyList_Check(value) && PyList_GET_SIZE(value) > 0) {
    last = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(value, PyList_GET_SIZE(value) - 1));
  } else if (const PySequenceMethods* base = deque_type()->tp_as_sequence;
             PyObject_TypeCheck(value, deque_type()) && base->sq_length(value) > 0) {
    last = steal_or_throw(base->sq_item(value, base->sq_length(value) - 1));
  }
  return PyBool_FromLong(last && py::type::handle_of(last).is(back_end.optional_items));
  END_HANDLE_TH_ERRORS
}

PyObject* leaves_of(PyObject*, PyObject* value) {
  HANDLE_TH_ERRORS
  py::list leaves;
  c10::SmallVector<py::object, 16> waiting{py::reinterpret_borrow<py::object>(value)};
  std::unordered_set<PyObject*> seen;
  // No tuple holds itself, so the first few need not be remembered.
  int64_t tuples = 0;
  while (!waiting.empty()) {
    const py::object next = waiting.pop_back_val();
    const py::object members = is_plain_type(Py_TYPE(next.ptr())) ? py::object() : members_of(next);
    if (!members) {
      leaves.append(next);
    } else if (PyTuple_Check(next.ptr())
                   ? ++tuples < 16 || seen.insert(next.ptr()).second
                   : seen.insert(next.ptr()).second && note_read(next.ptr())) {
      for (Py_ssize_t i = Py_SIZE(members.ptr()); i-- > 0;) {
        waiting.push_back(
            py::reinterpret_borrow<py::object>(PySequence_Fast_ITEMS(members.ptr())[i]));
      }
    }
  }
  return leaves.release().ptr();
  END_HANDLE_TH_ERRORS
}

// `empty` stands for a cell with nothing in it.
py::list cell_contents(const py::tuple& cells, py::handle empty) {
  py::list values;
  for (const py::handle cell : cells) {
    TORCH_CHECK_TYPE(PyCell_Check(cell.ptr()), "not a cell");
    values.append(PyCell_GET(cell.ptr()) ? PyCell_GET(cell.ptr()) : empty);
  }
  return values;
}

void fill_cells(const py::tuple& cells, const py::list& values, py::handle empty) {
  for (size_t i = 0; i < cells.size(); ++i) {
    if (PyCell_Set(cells[i].ptr(), empty.is(values[i]) ? nullptr : values[i].ptr()) < 0) {
      throw py::error_already_set();
    }
  }
}

PyObject* note_read_of(PyObject*, PyObject* container) {
  return note_read(container) ? Py_NewRef(container) : nullptr;
}

}  // namespace

void bind_objects(py::module_& m) {
  static PyMethodDef functions[] = {{"on_class", untyped(on_class), METH_FASTCALL},
                                    {"attributes_of", attributes_of, METH_O},
                                    {"leaves_of", leaves_of, METH_O},
                                    {"note_read", note_read_of, METH_O},
                                    {"is_ragged", is_ragged, METH_O},
                                    {}};
  if (PyModule_AddFunctions(m.ptr(), functions) < 0) {
    throw py::error_already_set();
  }
  m.def("members_of", [](py::handle value) -> py::object {
    const py::object members = members_of(value);
    PyObject** items = members ? PySequence_Fast_ITEMS(members.ptr()) : nullptr;
    py::list copy;
    std::for_each_n(items, members ? Py_SIZE(members.ptr()) : 0,
                    [&](py::handle x) { copy.append(x); });
    return members ? py::object(copy) : py::none();
  });
  m.def("cell_contents", cell_contents);
  m.def("fill_cells", fill_cells);
  // The caller keeps the set alive. Returns the one that it replaces.
  m.def("record_reads", [](std::optional<py::set> into) {
    PyObject* outer = std::exchange(reads, into ? into->ptr() : nullptr);
    return py::reinterpret_borrow<py::object>(outer ? outer : Py_None);
  });
}

}  // namespace torchext
