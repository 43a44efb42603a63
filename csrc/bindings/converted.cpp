#include "bindings/converted.h"

#include <torch/csrc/autograd/python_variable.h>

#include "transforms/value/shortcuts.h"
#include "transforms/vmap/level.h"

// After Python.h, which it needs.
#include <structmember.h>

namespace torchext {
namespace {

bool is_plain(PyObject* value, int depth = 0) {
  if (is_plain_type(Py_TYPE(value))) {
    return true;
  }
  const auto item_is_plain = [&](PyObject* item) { return is_plain(item, depth + 1); };
  if (PySlice_Check(value)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(value);
    return std::ranges::all_of(std::array{slice->start, slice->stop, slice->step}, item_is_plain);
  }
  if (depth > 3 || !(PyTuple_CheckExact(value) || (PyList_CheckExact(value) && note_read(value)))) {
    return false;
  }
  PyObject** items = PySequence_Fast_ITEMS(value);
  return std::all_of(items, items + PySequence_Fast_GET_SIZE(value), item_is_plain);
}

// A call in Python's vectorcall convention.
struct Arguments {
  size_t total() const { return count + (names ? PyTuple_GET_SIZE(names) : 0); }

  PyObject* pass_to(PyObject* function) const {
    return PyObject_Vectorcall(function, values, count, names);
  }

  PyObject* pass_to(py::handle function, PyObject* first) const {
    c10::SmallVector<PyObject*, 8> all{first};
    all.append(values, values + total());
    return PyObject_Vectorcall(function.ptr(), all.data(), count + 1, names);
  }

  PyObject* const* values;
  size_t count;
  PyObject* names = nullptr;
};

// If the call splits the batch before it has had any effect, the back end may repeat it in groups.
PyObject* call_or_retry(PyObject* function, const Arguments& arguments) {
  const int64_t effects = effect_count;
  PyObject* result = arguments.pass_to(function);
  // Nothing else refers to it, so the call has made it.
  if (result && Py_REFCNT(result) == 1 && !is_plain_type(Py_TYPE(result)) &&
      !PyTuple_Check(result)) {
    const auto made = py::reinterpret_steal<py::object>(result);
    return PyObject_CallOneArg(back_end.mark_new.ptr(), made.ptr());
  }
  if (result || effect_count != effects || !PyErr_ExceptionMatches(back_end.abandon_run.ptr())) {
    return result;
  }
  PyErr_Clear();
  return arguments.pass_to(back_end.retry, function);
}

// Calls `function` on plain arguments, and `otherwise(function, ...)` on any others.
struct Guarded {
  PyObject ob_base;
  vectorcallfunc call;
  PyObject *function, *otherwise;
};

PyObject* call_guarded(PyObject* self, PyObject* const* values, size_t count, PyObject* names) {
  const auto& guarded = *reinterpret_cast<Guarded*>(self);
  const Arguments arguments{values, static_cast<size_t>(PyVectorcall_NARGS(count)), names};
  const auto value_is_plain = [](PyObject* value) { return is_plain(value); };
  // A tensor with a keyword may stand for a number, as with `alpha`.
  const auto is_tensor = [](PyObject* value) { return THPVariable_CheckExact(value); };
  if (takes(Shortcut::kPlainValues) &&
      std::all_of(values, values + arguments.total(), value_is_plain) &&
      std::none_of(values + arguments.count, values + arguments.total(), is_tensor)) {
    return call_or_retry(guarded.function, arguments);
  }
  return arguments.pass_to(guarded.otherwise, guarded.function);
}

PyObject* make_guarded(PyObject* function, PyObject* otherwise) {
  Guarded* made = PyObject_New(Guarded, back_end.guarded);
  if (made) {
    made->call = call_guarded;
    made->function = Py_NewRef(function);
    made->otherwise = Py_NewRef(otherwise);
  }
  return reinterpret_cast<PyObject*>(made);
}

void free_guarded(PyObject* self) {
  Py_DECREF(reinterpret_cast<Guarded*>(self)->function);
  Py_DECREF(reinterpret_cast<Guarded*>(self)->otherwise);
  PyObject_Free(self);
  Py_DECREF(back_end.guarded);
}

PyTypeObject* make_guarded_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Guarded, call), READONLY}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(free_guarded)},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec{
      "torchext._C.Guarded", sizeof(Guarded), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  return reinterpret_cast<PyTypeObject*>(keep(steal_or_throw(PyType_FromSpec(&spec))).ptr());
}

// ---- The back end's entry points. Each has the signature of its namesake in Python.

PyObject* callee(PyObject*, PyObject* function);

// Whether reading it through an instance may run Python.
bool is_described(PyObject* found) {
  PyTypeObject* type = found ? Py_TYPE(found) : nullptr;
  return type && type->tp_descr_get &&
         (PyType_IsSubtype(type, &PyProperty_Type) ||
          !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE));
}

bool is_choice(PyObject* value) {
  return value && Py_IS_TYPE(value, reinterpret_cast<PyTypeObject*>(back_end.choice.ptr()));
}

bool is_per_example(PyObject* value) {
  return Py_TYPE(value)->tp_base == reinterpret_cast<PyTypeObject*>(back_end.choice.ptr())->tp_base;
}

PyObject* call_converted(PyObject* function, const Arguments& arguments) {
  const auto converted = py::reinterpret_steal<py::object>(callee(nullptr, function));
  return converted ? arguments.pass_to(converted.ptr()) : nullptr;
}

PyObject* interned(const char* name) {
  return PyUnicode_InternFromString(name);
}

// What `super()` finds in a class, for an instance. Null if nothing, and None for any other proxy.
PyObject* find_above(PyObject* proxy, PyObject* name, py::object& instance) {
  static PyObject *const self = interned("__self__"), *const this_class = interned("__thisclass__");
  instance = py::reinterpret_steal<py::object>(PyObject_GetAttr(proxy, self));
  const auto start = py::reinterpret_steal<py::object>(PyObject_GetAttr(proxy, this_class));
  const auto bases = py::reinterpret_borrow<py::tuple>(Py_TYPE(instance.ptr())->tp_mro);
  auto at = std::find_if(bases.begin(), bases.end(), [&](py::handle x) { return x.is(start); });
  if (at == bases.end() || PyType_Check(instance.ptr())) {
    return Py_None;
  }
  while (++at != bases.end()) {
    // A builtin class has no dict here, and no descriptor that runs Python.
    PyObject* own = reinterpret_cast<PyTypeObject*>((*at).ptr())->tp_dict;
    if (PyObject* found = own ? PyDict_GetItem(own, name) : nullptr) {
      return found;
    }
  }
  return nullptr;
}

PyObject* look_up(PyObject*, PyObject* const* values, Py_ssize_t count) {
  static PyObject* const fget = interned("fget");
  const Arguments arguments{values, static_cast<size_t>(count)};
  if (count != 2 || !PyUnicode_CheckExact(values[1]) || !takes(Shortcut::kPlainValues)) {
    return arguments.pass_to(back_end.look_up.ptr());
  }
  PyObject *owner = values[0], *name = values[1];
  auto instance = py::reinterpret_borrow<py::object>(owner);
  const bool is_class = PyType_Check(owner), is_proxy = Py_IS_TYPE(owner, &PySuper_Type);
  PyObject* found =
      is_proxy ? find_above(owner, name, instance) : _PyType_Lookup(Py_TYPE(owner), name);
  if (found && Py_IS_TYPE(found, &PyProperty_Type)) {
    const auto getter = py::reinterpret_steal<py::object>(PyObject_GetAttr(found, fget));
    if (!getter.is_none()) {
      return getter ? call_converted(getter.ptr(), {&instance.ptr(), 1}) : nullptr;
    }
  }
  if (is_described(found) || (THPVariable_Check(owner) && !THPVariable_CheckExact(owner)) ||
      (is_class && is_described(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(owner), name))) ||
      (is_proxy && found == Py_None)) {
    return arguments.pass_to(back_end.look_up.ptr());
  }
  PyTypeObject* base = Py_TYPE(owner);
  while (PyType_HasFeature(base, Py_TPFLAGS_HEAPTYPE) &&
         !PyType_HasFeature(base, Py_TPFLAGS_IMMUTABLETYPE)) {
    base = base->tp_base;
  }
  return base->tp_getattro(owner, name);
}

// A module's own attribute, parameter, buffer or child; null if it has none of that name.
PyObject* in_tables(PyObject* module, PyObject* name) {
  const auto own = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(module, nullptr));
  if (!own) {
    PyErr_Clear();
    return nullptr;
  }
  PyObject* found = PyDict_GetItem(own.ptr(), name);
  for (const py::handle key : back_end.module_tables) {
    PyObject* table = found ? nullptr : PyDict_GetItem(own.ptr(), key.ptr());
    found = table && PyDict_Check(table) ? PyDict_GetItem(table, name) : found;
  }
  return Py_XNewRef(found);
}

PyObject* attribute(PyObject*, PyObject* const* values, Py_ssize_t count) {
  static PyObject *const getattribute = interned("__getattribute__"), *const getattr =
                                                                          interned("__getattr__");
  const Arguments arguments{values, static_cast<size_t>(count)};
  const auto in_python = [&] { return arguments.pass_to(back_end.attribute.ptr()); };
  if (count != 2 || !takes(Shortcut::kPlainValues)) {
    return in_python();
  }
  PyObject *owner = values[0], *name = values[1];
  PyTypeObject* type = Py_TYPE(owner);
  PyObject* found = nullptr;
  if (THPVariable_CheckExact(owner)) {
    // Anything that its class lacks may be one that a join has lost.
    if (PySet_Contains(back_end.special_attributes.ptr(), name) || !_PyType_Lookup(type, name)) {
      return in_python();
    }
    return PyObject_GenericGetAttr(owner, name);
  }
  PyObject *own = _PyType_Lookup(type, getattribute), *missing = _PyType_Lookup(type, getattr);
  if (!own) {
    return in_python();
  }
  const bool is_in_c = Py_IS_TYPE(own, &PyWrapperDescr_Type);
  if (is_per_example(owner) || !(is_in_c || PyFunction_Check(own)) ||
      (reads && PySet_Add(reads, name) < 0)) {
    return in_python();
  }
  if (is_in_c && missing == back_end.module_getattr.ptr() && !_PyType_Lookup(type, name)) {
    found = in_tables(owner, name);
  }
  if (!found) {
    found = is_in_c ? look_up(nullptr, values, 2) : call_converted(own, arguments);
  }
  if (is_choice(found)) {
    return Arguments{values, 2}.pass_to(back_end.chosen_attribute,
                                        py::reinterpret_steal<py::object>(found).ptr());
  }
  if (found || !missing || !PyErr_ExceptionMatches(PyExc_AttributeError)) {
    return found;
  }
  PyErr_Clear();
  return arguments.pass_to(back_end.missing_attribute.ptr());
}

// Its `__hash__` and `__eq__` are C's.
bool is_plain_key(PyObject* key) {
  return PyUnicode_CheckExact(key) || PyLong_CheckExact(key);
}

// What a dict has for `key`: null if nothing, and empty unless that is so for all examples.
std::optional<PyObject*> entry_of(PyObject* table, PyObject* key) {
  if (!PyDict_CheckExact(table) || !is_plain_key(key) || !note_read(table)) {
    return std::nullopt;
  }
  PyObject* found = PyDict_GetItem(table, key);
  return is_choice(found) ? std::nullopt : std::optional(found);
}

// `method` is a dict's `get`.
PyObject* dict_get(PyObject* method, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  const bool is_usual = (count == 1 || count == 2) && !names;
  if (const auto found =
          is_usual ? entry_of(PyCFunction_GET_SELF(method), values[0]) : std::nullopt) {
    return Py_NewRef(*found ? *found : count == 2 ? values[1] : Py_None);
  }
  return Arguments{values, static_cast<size_t>(count), names}.pass_to(back_end.call_method, method);
}

template <bool negated>
PyObject* in(PyObject*, PyObject* const* values, Py_ssize_t count) {
  if (count == 2 && takes(Shortcut::kPlainValues)) {
    PyObject *key = values[0], *container = values[1];
    if (const auto found = entry_of(container, key)) {
      return PyBool_FromLong((*found != nullptr) != negated);
    }
    if (PyAnySet_CheckExact(container) && is_plain_key(key) && note_read(container)) {
      const int is_there = PySet_Contains(container, key);
      return is_there < 0 ? nullptr : PyBool_FromLong(is_there != negated);
    }
  }
  return PyObject_Vectorcall((negated ? back_end.not_in : back_end.in_).ptr(), values, count,
                             nullptr);
}

PyObject* item(PyObject*, PyObject* const* values, Py_ssize_t count) {
  static const py::handle getitem = keep(py::module_::import("operator").attr("getitem"));
  const Arguments arguments{values, static_cast<size_t>(count)};
  if (count == 2 && takes(Shortcut::kPlainValues)) {
    PyObject *owner = values[0], *key = values[1];
    if (PyTuple_CheckExact(owner) && PyLong_CheckExact(key)) {
      return PyObject_GetItem(owner, key);
    }
    if (PyList_CheckExact(owner) && PyLong_CheckExact(key)) {
      // What stands for the items that only some examples have is last.
      const Py_ssize_t i = PyNumber_AsSsize_t(key, nullptr);
      if (i >= 0 && i < PyList_GET_SIZE(owner) && !is_per_example(PyList_GET_ITEM(owner, i))) {
        return note_read(owner) ? Py_NewRef(PyList_GET_ITEM(owner, i)) : nullptr;
      }
    }
    if (is_plain_type(Py_TYPE(owner)) && is_plain(key)) {
      return call_or_retry(getitem.ptr(), arguments);
    }
    if (PyObject* found = entry_of(owner, key).value_or(nullptr)) {
      return Py_NewRef(found);
    }
  }
  return arguments.pass_to(back_end.item.ptr());
}

// Null, with no error set, unless the back end has converted this function's code before.
PyObject* converted_function(PyObject* function) {
  const auto* from = reinterpret_cast<PyFunctionObject*>(function);
  const auto key = py::reinterpret_steal<py::object>(PyLong_FromVoidPtr(from->func_code));
  PyObject* code = key ? PyDict_GetItem(back_end.converted_codes.ptr(), key.ptr()) : nullptr;
  auto* to =
      reinterpret_cast<PyFunctionObject*>(PyDict_GetItem(back_end.recent_callees.ptr(), function));
  if (to && to->func_code == code && to->func_defaults == from->func_defaults &&
      to->func_kwdefaults == from->func_kwdefaults) {
    return Py_NewRef(to);
  }
  auto made =
      py::reinterpret_steal<py::object>(code ? PyFunction_New(code, from->func_globals) : nullptr);
  if (!(to = reinterpret_cast<PyFunctionObject*>(made.ptr()))) {
    return nullptr;
  }
  to->func_defaults = Py_XNewRef(from->func_defaults);
  to->func_kwdefaults = Py_XNewRef(from->func_kwdefaults);
  to->func_closure = Py_XNewRef(from->func_closure);
  // A lambda or a local function is left to die with what it holds.
  const bool lasts = PyUnicode_FindChar(to->func_qualname, '<', 0, PY_SSIZE_T_MAX, 1) == -1;
  if (lasts && PyDict_SetItem(back_end.recent_callees.ptr(), function, made.ptr()) < 0) {
    return nullptr;
  }
  return made.release().ptr();
}

PyObject* callee(PyObject*, PyObject* function) {
  if (!takes(Shortcut::kPlainValues)) {
    return PyObject_CallOneArg(back_end.callee.ptr(), function);
  }
  PyObject* self = PyCFunction_Check(function) ? PyCFunction_GET_SELF(function) : nullptr;
  if (self && THPVariable_CheckExact(self)) {
    // By the address of a name, which is a constant of torch's.
    static std::unordered_map<const char*, bool> is_special;
    const char* name = reinterpret_cast<PyCFunctionObject*>(function)->m_ml->ml_name;
    const auto [entry, is_new] = is_special.try_emplace(name);
    if (is_new) {
      entry->second = back_end.special_methods.contains(name);
    }
    if (!entry->second) {
      return make_guarded(function, back_end.call_torch.ptr());
    }
  }
  if (self && (PyList_CheckExact(self) || PyDict_CheckExact(self))) {
    const std::string_view name = reinterpret_cast<PyCFunctionObject*>(function)->m_ml->ml_name;
    static PyMethodDef get{"get", untyped(dict_get), METH_FASTCALL | METH_KEYWORDS};
    if (name == "get") {
      return PyCFunction_New(&get, function);
    }
    if (!name.starts_with("__")) {
      return name == "append" ? PyMethod_New(back_end.append.ptr(), self)
                              : PyMethod_New(back_end.call_method.ptr(), function);
    }
  }
  PyObject* plain = PyMethod_Check(function) ? PyMethod_GET_FUNCTION(function) : function;
  // Any other kind might have a `__hash__` of the user's.
  const bool may_be_known =
      PyCFunction_Check(plain) || PyFunction_Check(plain) || PyType_CheckExact(plain);
  auto converted = py::reinterpret_borrow<py::object>(
      may_be_known ? PyDict_GetItem(back_end.known_callees.ptr(), plain) : nullptr);
  if (!converted && PyFunction_Check(plain)) {
    converted = py::reinterpret_steal<py::object>(converted_function(plain));
  }
  if (!converted) {
    return PyErr_Occurred() ? nullptr : PyObject_CallOneArg(back_end.callee.ptr(), function);
  }
  return plain == function ? Py_NewRef(converted.ptr())
                           : PyMethod_New(converted.ptr(), PyMethod_GET_SELF(function));
}

// Empty unless all examples agree, and no Python need run.
std::optional<bool> truth_of(PyObject* value) {
  const bool is_simple =
      PyBool_Check(value) || value == Py_None || is_plain_key(value) || PyTuple_CheckExact(value);
  return is_simple ? std::optional(PyObject_IsTrue(value) == 1) : std::nullopt;
}

PyObject* if_stmt(PyObject*, PyObject* const* values, Py_ssize_t count) {
  if (const auto truth = count > 0 ? truth_of(values[0]) : std::nullopt) {
    return Py_NewRef((*truth ? back_end.always : back_end.never).ptr());
  }
  return PyObject_Vectorcall(back_end.if_stmt.ptr(), values, count, nullptr);
}

template <bool negated>
PyObject* to_bool(PyObject*, PyObject* value) {
  if (const auto truth = truth_of(value)) {
    return PyBool_FromLong(*truth != negated);
  }
  return PyObject_CallOneArg((negated ? back_end.not_ : back_end.to_bool).ptr(), value);
}

template <bool negated>
PyObject* is(PyObject*, PyObject* const* values, Py_ssize_t count) {
  // What a join has copied keeps its type, unless it was a parameter.
  const auto may_be_one = [](PyObject* a, PyObject* b) {
    return Py_TYPE(a) == Py_TYPE(b) || (THPVariable_CheckExact(a) && THPVariable_CheckExact(b));
  };
  if (count == 2 && !is_per_example(values[0]) && !is_per_example(values[1]) &&
      (values[0] == values[1] || !may_be_one(values[0], values[1]))) {
    return PyBool_FromLong((values[0] == values[1]) != negated);
  }
  return PyObject_Vectorcall((negated ? back_end.is_not : back_end.is_).ptr(), values, count,
                             nullptr);
}

PyObject* is_instance(PyObject*, PyObject* const* values, Py_ssize_t count) {
  static const py::handle abc = keep(py::module_::import("abc").attr("ABCMeta"));
  // A merged tensor may stand for a parameter, which only a metaclass can tell.
  const auto is_class = [&](py::handle x) {
    return PyType_CheckExact(x.ptr()) ||
           (py::type::handle_of(x).is(abc) && !THPVariable_CheckExact(values[0]));
  };
  if (count == 2 && takes(Shortcut::kPlainValues) && !is_per_example(values[0]) &&
      (values[1] == THPVariableClass || is_class(values[1]) ||
       (PyTuple_CheckExact(values[1]) &&
        std::all_of(PySequence_Fast_ITEMS(values[1]),
                    PySequence_Fast_ITEMS(values[1]) + PyTuple_GET_SIZE(values[1]), is_class)))) {
    const int is_one = PyObject_IsInstance(values[0], values[1]);
    return is_one < 0 ? nullptr : PyBool_FromLong(is_one);
  }
  return PyObject_Vectorcall(back_end.is_instance.ptr(), values, count, nullptr);
}

template <int position>
PyObject* pick(PyObject*, PyObject* const* values, Py_ssize_t count) {
  return count == 2 ? Py_NewRef(values[position])
                    : PyErr_Format(PyExc_TypeError, "needs two values");
}

PyObject* retried(PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  if (count == 0) {
    return PyErr_Format(PyExc_TypeError, "retried() needs a function");
  }
  return call_or_retry(values[0], {values + 1, static_cast<size_t>(count - 1), names});
}

void connect_back_end(const py::kwargs& given) {
  const auto kept = [&](const char* name) { return keep(given[name]); };
  back_end.attribute = kept("attribute");
  back_end.look_up = kept("look_up");
  back_end.chosen_attribute = kept("chosen_attribute");
  back_end.missing_attribute = kept("missing_attribute");
  back_end.module_getattr = kept("module_getattr");
  back_end.module_tables = kept("module_tables");
  back_end.item = kept("item");
  back_end.callee = kept("callee");
  back_end.if_stmt = kept("if_stmt");
  back_end.to_bool = kept("to_bool");
  back_end.not_ = kept("not_");
  back_end.is_ = kept("is_");
  back_end.is_not = kept("is_not");
  back_end.retry = kept("retry");
  back_end.call_torch = kept("call_torch");
  back_end.append = kept("append");
  back_end.call_method = kept("call_method");
  back_end.in_ = kept("in_");
  back_end.not_in = kept("not_in");
  back_end.is_instance = kept("is_instance");
  back_end.optional_items = kept("optional_items");
  back_end.mark_new = kept("mark_new");
  back_end.always = kept("always");
  back_end.never = kept("never");
  back_end.abandon_run = kept("abandon_run");
  back_end.choice = kept("choice");
  back_end.converted_codes = kept("converted_codes");
  back_end.recent_callees = kept("recent_callees");
  back_end.known_callees = kept("known_callees");
  back_end.special_attributes = kept("special_attributes");
  back_end.special_methods = kept("special_methods");
  for (const py::handle type : kept("plain_types")) {
    back_end.plain_types.push_back(reinterpret_cast<PyTypeObject*>(type.ptr()));
  }
}

}  // namespace

void bind_converted(py::module_& m) {
  // Not through pybind11, whose dispatch would cost more than these do.
  static PyMethodDef functions[] = {{"attribute", untyped(attribute), METH_FASTCALL},
                                    {"look_up", untyped(look_up), METH_FASTCALL},
                                    {"item", untyped(item), METH_FASTCALL},
                                    {"callee", callee, METH_O},
                                    {"if_stmt", untyped(if_stmt), METH_FASTCALL},
                                    {"to_bool", to_bool<false>, METH_O},
                                    {"not_", to_bool<true>, METH_O},
                                    {"is_", untyped(is<false>), METH_FASTCALL},
                                    {"is_not", untyped(is<true>), METH_FASTCALL},
                                    {"in_", untyped(in<false>), METH_FASTCALL},
                                    {"not_in", untyped(in<true>), METH_FASTCALL},
                                    {"is_instance", untyped(is_instance), METH_FASTCALL},
                                    {"first", untyped(pick<0>), METH_FASTCALL},
                                    {"second", untyped(pick<1>), METH_FASTCALL},
                                    {"retried", untyped(retried), METH_FASTCALL | METH_KEYWORDS},
                                    {}};
  if (PyModule_AddFunctions(m.ptr(), functions) < 0) {
    throw py::error_already_set();
  }
  back_end.guarded = make_guarded_type();
  m.def("guarded", [](py::handle function, py::handle otherwise) {
    return steal_or_throw(make_guarded(function.ptr(), otherwise.ptr()));
  });
  m.def("connect_back_end", connect_back_end);
}

}  // namespace torchext
