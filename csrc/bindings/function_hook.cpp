// The hook on `autograd.Function.apply`. `function_hook.py` says why there is one.
//
// Every route to `apply` ends in one entry of torch's table of C methods, and the hook takes that
// entry. Replacing an attribute would miss `relu = MyRelu.apply`, if that line has already run.
#include "bindings/bindings.h"

namespace torchext {
namespace {

// Guarded by the GIL.
PyMethodDef torch_apply;
PyObject* our_apply = nullptr;

// Whether the entry takes keywords depends on the version, and only its flags tell.
PyObject* call_torch(PyObject* cls, PyObject* args, PyObject* kwargs) {
  if (torch_apply.ml_flags & METH_KEYWORDS) {
    const auto untyped = reinterpret_cast<void (*)()>(torch_apply.ml_meth);
    return reinterpret_cast<PyCFunctionWithKeywords>(untyped)(cls, args, kwargs);
  }
  return torch_apply.ml_meth(cls, args);
}

PyObject* hook(PyObject* cls, PyObject* args, PyObject* kwargs) {
  return current_frame() ? PyObject_CallFunctionObjArgs(our_apply, cls, args,
                                                        kwargs ? kwargs : Py_None, nullptr)
                         : call_torch(cls, args, kwargs);
}

PyObject* hook_without_keywords(PyObject* cls, PyObject* args) {
  return hook(cls, args, nullptr);
}

PyMethodDef& entry_of_apply() {
  const py::object base = py::module_::import("torch._C").attr("_FunctionBase");
  const py::object apply = base.attr("__dict__").attr("get")("apply");
  PyMethodDef* entry = Py_IS_TYPE(apply.ptr(), &PyClassMethodDescr_Type)
                           ? reinterpret_cast<PyMethodDescrObject*>(apply.ptr())->d_method
                           : nullptr;
  TORCH_CHECK(entry && (entry->ml_flags & ~METH_KEYWORDS) == (METH_CLASS | METH_VARARGS),
              "torchext's transforms cannot follow autograd.Function.apply in this torch, and "
              "would lose gradients. Use a torch that torchext is tested with.");
  return *entry;
}

// Inside a transform, `apply` then becomes `function(cls, args, kwargs or None)`.
void hook_function_apply(py::object function) {
  PyMethodDef& entry = entry_of_apply();
  if (!std::exchange(our_apply, function.release().ptr())) {
    torch_apply = entry;
    entry.ml_meth = entry.ml_flags & METH_KEYWORDS
                        ? reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(hook))
                        : hook_without_keywords;
  }
}

}  // namespace

void bind_function_hook(py::module_& m) {
  m.def("hook_function_apply", raising(hook_function_apply));
  m.def("unhooked_apply", [](py::type cls, py::tuple args) {
    return steal_or_throw(call_torch(cls.ptr(), args.ptr(), nullptr));
  });
}

}  // namespace torchext
