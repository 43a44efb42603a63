// Note [Hooks]
// Some of torch's C functions are no operators, and do what a level must know of. We take their
// entries in torch's tables of methods and slots. Replacing an attribute would miss any reference
// that was taken earlier, such as `relu = MyRelu.apply`. Outside a transform, each hook calls
// torch's function and nothing else. `torchext/patches/` declares them.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/bindings.h"
#include "core/keys.h"
#include "transforms/autograd/captures.h"
#include "transforms/vmap/alone.h"
#include "transforms/vmap/examples.h"
#include "transforms/vmap/subscript.h"

namespace torchext {
namespace {

py::object own_attribute(py::handle type, const char* name) {
  return type.attr("__dict__").attr("get")(name);
}

py::object own_attribute(const char* type, const char* name) {
  return own_attribute(py::module_::import("torch._C").attr(type), name);
}

void check_hookable(bool found, const char* name) {
  TORCH_CHECK(found, "torchext's transforms cannot follow `", name,
              "` in this torch, and would give wrong results. Use a torch that torchext is tested "
              "with.");
}

// Set with the bindings.
py::handle python_has_torch_function;

bool has_torch_function(py::handle tensor) {
  return python_has_torch_function(tensor).cast<bool>();
}

// ---- Methods

// Gives the call's result, or a null object to leave the call to torch.
using Handler = py::object (*)(PyObject* self, PyObject* args, PyObject* kwargs);

bool is_in_transform() {
  return current_frame();
}

template <Handler handler, bool (*applies)() = is_in_transform>
class MethodHook {
 public:
  // `type` is a class, or the name of one in `torch._C`.
  static void install(auto type, const char* name) {
    const py::object method = own_attribute(type, name);
    const bool in_table = Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type) ||
                          Py_IS_TYPE(method.ptr(), &PyClassMethodDescr_Type);
    PyMethodDef* entry =
        in_table ? reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method : nullptr;
    check_hookable(entry && (entry->ml_flags & (METH_VARARGS | METH_NOARGS | METH_O)), name);
    if (!torchs_.ml_meth) {
      torchs_ = *entry;
      entry->ml_meth = entry->ml_flags & METH_KEYWORDS
                           ? reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(hook))
                           : hook_without_keywords;
    }
  }

  // Whether an entry takes keywords depends on the version, and only its flags tell.
  static PyObject* call_torch(PyObject* self, PyObject* args, PyObject* kwargs) {
    if (torchs_.ml_flags & METH_KEYWORDS) {
      const auto untyped = reinterpret_cast<void (*)()>(torchs_.ml_meth);
      return reinterpret_cast<PyCFunctionWithKeywords>(untyped)(self, args, kwargs);
    }
    return torchs_.ml_meth(self, args);
  }

 private:
  static PyObject* hook(PyObject* self, PyObject* args, PyObject* kwargs) {
    return applies() ? handle(self, args, kwargs) : call_torch(self, args, kwargs);
  }

  static PyObject* hook_without_keywords(PyObject* self, PyObject* args) {
    return hook(self, args, nullptr);
  }

  static PyObject* handle(PyObject* self, PyObject* args, PyObject* kwargs) {
    try {
      py::object result = handler(self, args, kwargs);
      return result ? result.release().ptr() : call_torch(self, args, kwargs);
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception&) {
      torch::translate_exception_to_python(std::current_exception());
    }
    return nullptr;
  }

  static inline PyMethodDef torchs_{};
};

// Set once, with the GIL.
py::handle python_apply, python_backward, python_get, python_set, python_draw;

std::vector<Tensor> tensors_among(py::handle items) {
  std::vector<Tensor> found;
  for (const py::handle item : items) {
    if (THPVariable_Check(item.ptr())) {
      found.push_back(THPVariable_Unpack(item.ptr()));
    }
  }
  return found;
}

py::object apply(PyObject* cls, PyObject* args, PyObject* kwargs) {
  if (current_frame()) {
    return python_apply(py::handle(cls), py::handle(args),
                        kwargs ? py::handle(kwargs) : py::none());
  }
  std::ranges::for_each(tensors_among(args), OperatorWatch::note_use);
  return {};
}

bool is_in_transform_or_watched() {
  return current_frame() || OperatorWatch::innermost();
}

using ApplyHook = MethodHook<apply, is_in_transform_or_watched>;

// torch reads the elements through a pointer, which a batch cannot give.
py::object tolist(PyObject* self, PyObject*, PyObject*) {
  const Tensor& tensor = THPVariable_Unpack(self);
  if (!any_layer(tensor, is_batched)) {
    return {};
  }
  const Tensor agreed = agreed_value(tensor);
  Descend below_all;
  return py::cast(agreed).attr("tolist")();
}

// torch's own refusal would be an error that the function could catch.
py::object data_ptr(PyObject* self, PyObject*, PyObject*) {
  for_each_layer(THPVariable_Unpack(self), [](const Tensor& layer) {
    if (Wrapper* wrapper = Wrapper::of(layer); is_batched(layer) && wrapper->level()->running()) {
      wrapper->level()->will_lend_memory(*wrapper);
    }
  });
  return {};
}

// torch refuses a tensor that requires grad, but sees only its outermost layer, and no tangent.
py::object numpy(PyObject* self, PyObject* args, PyObject* kwargs) {
  const bool forced = kwargs && py::bool_(py::handle(kwargs).attr("get")("force"));
  const Tensor& tensor = THPVariable_Unpack(self);
  const auto is_tracked = [](const Tensor& layer) {
    const Wrapper* wrapper = Wrapper::of(layer);
    return wrapper && wrapper->level()->running() &&
           (has_tangent(layer) || (layer.requires_grad() && c10::GradMode::is_enabled()));
  };
  constexpr const char* kLost =
      "numpy() was called on a tensor that is being differentiated, and NumPy would lose its "
      "derivative. Use torch operators, or tensor.detach().numpy() for a constant.";
  for_each_layer(tensor, [&](const Tensor& layer) {
    if (!forced && is_tracked(layer)) {
      // Plain autograd raises too, so a function may expect that.
      TORCH_CHECK(!tensor.requires_grad(), kLost);
      Wrapper::of(layer)->level()->refuse(kLost);
    }
  });
  // The array may be written, with no operator. See Note [Copies for views].
  for (const Frame* frame = current_frame(); frame; frame = frame->parent.get()) {
    if (VmapLevel* each = VmapLevel::of(*frame->level); each && !any_layer(tensor, is_batched)) {
      each->check_view_copies(tensor);
    }
  }
  Wrapper* wrapper = Wrapper::of(tensor);
  VmapLevel* level = wrapper && wrapper->batched() ? VmapLevel::of(*wrapper->level()) : nullptr;
  if (!level || !level->running() || level->batch_size == 1 || Wrapper::of(wrapper->inner())) {
    return data_ptr(self, args, kwargs);
  }
  if (!level->runs_singly) {
    level->disagree({{}, kMemoryIsRead, "Use torch operators on it"});
    level->is_first_spoiled = true;
  }
  // A write to the array could not be undone, so it gets a copy.
  const Tensor own = Examples({tensor}).values(0);
  Descend below_all;
  const py::object first = py::cast(own.select(0, 0).clone());
  return first.attr("numpy")(py::arg("force") = forced);
}

bool always() {
  return true;
}

// torch's oldest interfaces look for a backend in the highest key, which on a wrapper is ours. They
// get this empty tensor of the same type.
py::object of_same_type(const Tensor& wrapper) {
  return py::cast(Tensor(at::detail::make_tensor<c10::TensorImpl>(
      wrapper.key_set().remove(keys::kFront), wrapper.dtype(), wrapper.device())));
}

template <const char* name>
py::object construct(PyObject* self, PyObject* args, PyObject* kwargs) {
  const Tensor& tensor = THPVariable_Unpack(self);
  // A mode or a subclass has its turn first, and then sends the call here again.
  if (!Wrapper::of(tensor) || has_torch_function(self)) {
    return {};
  }
  using Hook = MethodHook<construct<name>, always>;
  return steal_or_throw(Hook::call_torch(of_same_type(tensor).ptr(), args, kwargs));
}

// `isinstance(value, torch.FloatTensor)`
py::object is_of_type(PyObject* type, PyObject* value, PyObject*) {
  if (!THPVariable_Check(value) || !Wrapper::of(THPVariable_Unpack(value))) {
    return {};
  }
  const py::object like = of_same_type(THPVariable_Unpack(value));
  return steal_or_throw(MethodHook<is_of_type, always>::call_torch(type, like.ptr(), nullptr));
}

constexpr char kNew[] = "new", kNewTensor[] = "new_tensor";

// Calls `visit` with each running vmap, and the generator `self`.
template <class Visitor>
py::object with_each_vmap(PyObject* self, Visitor&& visit) {
  const auto generator = py::handle(self).cast<at::Generator>();
  for (const Frame* frame = current_frame(); frame; frame = frame->parent.get()) {
    if (VmapLevel* level = VmapLevel::of(*frame->level)) {
      visit(*level, generator);
    }
  }
  return {};
}

py::object get_state(PyObject* self, PyObject*, PyObject*) {
  return with_each_vmap(self, [](VmapLevel& level, const at::Generator& generator) {
    if (level.shares_draws(generator)) {
      level.will_use_shared(generator, /*is_narrowed=*/false);
    }
  });
}

// A loop would seed it for each example, and so draw the same numbers for each.
py::object manual_seed(PyObject* self, PyObject*, PyObject*) {
  with_each_vmap(self, [](VmapLevel& level, const at::Generator& generator) {
    if (level.randomness == Randomness::kDifferent) {
      level.note_seeding(generator);
    }
  });
  return get_state(self, nullptr, nullptr);
}

// There is no telling whether that state comes from before the seeding.
py::object set_state(PyObject* self, PyObject*, PyObject*) {
  with_each_vmap(self, [](VmapLevel& level, const at::Generator& generator) {
    if (level.batch_size > 1 && level.was_seeded(generator)) {
      level.disagree({{},
                      "the function seeds a generator, and then sets its state",
                      "Use a torch.Generator of its own"});
    }
  });
  return get_state(self, nullptr, nullptr);
}

bool is_in_transform_or_alone() {
  return current_frame() || ExampleAlone::is_any_running();
}

// Every draw from Python's `random` ends in one of two methods.
template <int method>
py::object will_draw(PyObject* generator, PyObject*, PyObject*) {
  python_draw(py::handle(generator));
  return {};
}

// ---- Backward passes

// The backward of a Function that was applied in a transform may run after it.
bool is_pass_followed() {
  return is_in_transform_or_alone() || torch::autograd::get_current_graph_task_id() >= 0;
}

template <class Test>
bool any_wrapper_in(py::handle tensors, Test&& test) {
  for (Py_ssize_t i = 0; PyTuple_Check(tensors.ptr()) && i < PyTuple_GET_SIZE(tensors.ptr()); ++i) {
    PyObject* item = PyTuple_GET_ITEM(tensors.ptr(), i);
    const Wrapper* wrapper =
        THPVariable_Check(item) ? Wrapper::of(THPVariable_Unpack(item)) : nullptr;
    if (wrapper && test(*wrapper->level())) {
      return true;
    }
  }
  return false;
}

py::object run_backward(PyObject* engine, PyObject* args, PyObject* kwargs);
using BackwardHook = MethodHook<run_backward, is_pass_followed>;

// The engine takes the seeds before it has a graph task.
thread_local bool starts_pass = false;

py::object call_engine(PyObject* engine, PyObject* args, PyObject* kwargs) {
  const bool before = std::exchange(starts_pass, true);
  const auto finish = c10::make_scope_exit([&] { starts_pass = before; });
  return steal_or_throw(BackwardHook::call_torch(engine, args, kwargs));
}

py::object run_backward(PyObject* engine, PyObject* args, PyObject* kwargs) {
  // `torch.autograd` passes the roots, seeds, keep_graph, create_graph and inputs by position.
  if (PyTuple_GET_SIZE(args) < 5) {
    return {};
  }
  const py::handle roots = PyTuple_GET_ITEM(args, 0), inputs = PyTuple_GET_ITEM(args, 4);
  const auto has_ended = [](const Level& level) { return !level.running(); };
  TORCH_CHECK(!any_wrapper_in(inputs, has_ended) || any_wrapper_in(roots, has_ended),
              "torchext: a gradient was asked for a tensor of a transform that has ended, and "
              "would be lost. If an autograd.Function's backward computes its forward again, let "
              "it use `x = x.detach().requires_grad_()` of its saved inputs, or a module whose "
              "parameters functional_call has set, and not tensors from a closure.");
  if (const OperatorWatch* watch = OperatorWatch::innermost(); watch && py::len(inputs) == 0) {
    watch->will_accumulate(tensors_among(roots));
  }
  if (!any_wrapper_in(roots, std::mem_fn(&Level::running))) {
    if (!c10::impl::tls_is_dispatch_key_included(keys::kAlone) || !kwargs ||
        !py::bool_(py::handle(kwargs).attr("get")("accumulate_grad"))) {
      return call_engine(engine, args, kwargs);
    }
    const c10::impl::IncludeDispatchKeyGuard front(keys::kFront);
    return call_engine(engine, args, kwargs);
  }
  return python_backward(py::handle(engine), py::handle(args),
                         kwargs ? py::handle(kwargs) : py::none());
}

PyGetSetDef torch_grad{};

// Returns false, with an error set, on failure.
bool before_use_of_grad(PyObject* self) {
  try {
    if (current_frame()) {
      TransparentLevel::will_use_grad(THPVariable_Unpack(self));
    }
    return true;
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return false;
  }
}

void hook_grad_attribute() {
  const py::object attribute = own_attribute("TensorBase", "grad");
  check_hookable(Py_IS_TYPE(attribute.ptr(), &PyGetSetDescr_Type), "grad");
  PyGetSetDef* entry = reinterpret_cast<PyGetSetDescrObject*>(attribute.ptr())->d_getset;
  if (!torch_grad.get) {
    torch_grad = *entry;
    entry->get = [](PyObject* self, void* closure) {
      return before_use_of_grad(self) ? torch_grad.get(self, closure) : nullptr;
    };
    entry->set = [](PyObject* self, PyObject* value, void* closure) {
      return before_use_of_grad(self) ? torch_grad.set(self, value, closure) : -1;
    };
  }
}

// ---- Subscripts

binaryfunc torch_get = nullptr;
objobjargproc torch_set = nullptr;

bool is_ours(PyObject* self, PyObject* index) {
  const auto is_integer = [](PyObject* item) {
    return THPVariable_Check(item) && is_per_example_integer(THPVariable_Unpack(item));
  };
  const auto varies = [&](PyObject* item) {
    const auto* slice = PySlice_Check(item) ? reinterpret_cast<PySliceObject*>(item) : nullptr;
    return slice ? is_integer(slice->start) || is_integer(slice->stop) : is_integer(item);
  };
  if (!current_frame()) {
    return false;
  }
  bool found = varies(index);
  for (Py_ssize_t i = 0; PyTuple_Check(index) && i < PyTuple_GET_SIZE(index); ++i) {
    found = found || varies(PyTuple_GET_ITEM(index, i));
  }
  // A mode or a subclass has its turn first, and then sends the subscript here again.
  return found && !has_torch_function(self);
}

PyObject* get_item(PyObject* self, PyObject* index) {
  return is_ours(self, index) ? PyObject_CallFunctionObjArgs(python_get.ptr(), self, index, nullptr)
                              : torch_get(self, index);
}

int set_item(PyObject* self, PyObject* index, PyObject* value) {
  if (!value || !is_ours(self, index)) {
    return torch_set(self, index, value);
  }
  const auto result = py::reinterpret_steal<py::object>(
      PyObject_CallFunctionObjArgs(python_set.ptr(), self, index, value, nullptr));
  return result ? 0 : -1;
}

// A subclass copies its base's slots when it is made.
void replace_slots(py::handle type) {
  if (PyMappingMethods* slots = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_as_mapping) {
    slots->mp_subscript = slots->mp_subscript == torch_get ? get_item : slots->mp_subscript;
    slots->mp_ass_subscript =
        slots->mp_ass_subscript == torch_set ? set_item : slots->mp_ass_subscript;
  }
  for (const py::handle subclass :
       py::handle(reinterpret_cast<PyObject*>(&PyType_Type)).attr("__subclasses__")(type)) {
    replace_slots(subclass);
  }
}

// What `Tensor.__getitem__` calls, and what later subclasses get their slots from.
void*& function_behind(const char* name) {
  const py::object method = own_attribute("TensorBase", name);
  check_hookable(Py_IS_TYPE(method.ptr(), &PyWrapperDescr_Type), name);
  return reinterpret_cast<PyWrapperDescrObject*>(method.ptr())->d_wrapped;
}

// Inside a transform, a subscript with a per-example integer then becomes `get(self, index)` or
// `set(self, index, value)`.
void hook_subscripts(py::object get, py::object set) {
  python_get = keep(std::move(get));
  python_set = keep(std::move(set));
  if (!torch_get) {
    void *&getter = function_behind("__getitem__"), *&setter = function_behind("__setitem__");
    torch_get =
        reinterpret_cast<binaryfunc>(std::exchange(getter, reinterpret_cast<void*>(get_item)));
    torch_set =
        reinterpret_cast<objobjargproc>(std::exchange(setter, reinterpret_cast<void*>(set_item)));
    function_behind("__delitem__") = setter;
    replace_slots(py::module_::import("torch._C").attr("TensorBase"));
  }
}

}  // namespace

void bind_hooks(py::module_& m) {
  python_has_torch_function =
      keep(py::module_::import("torch.overrides").attr("has_torch_function_unary"));
  // Inside a transform, `apply` then becomes `function(cls, args, kwargs or None)`.
  m.def("hook_function_apply", raising([](py::object function) {
          python_apply = keep(std::move(function));
          ApplyHook::install("_FunctionBase", "apply");
        }));
  m.def("unhooked_apply", [](py::type cls, py::tuple args) {
    return steal_or_throw(ApplyHook::call_torch(cls.ptr(), args.ptr(), nullptr));
  });
  // A pass that starts at a running level then becomes `function(engine, args, kwargs or None)`.
  m.def("hook_backward_passes", raising([](py::object function) {
          python_backward = keep(std::move(function));
          BackwardHook::install("_ImperativeEngine", "run_backward");
          hook_grad_attribute();
          host().is_in_engine = [] {
            return !PyGILState_Check() &&
                   (starts_pass || torch::autograd::get_current_graph_task_id() >= 0);
          };
        }));
  m.def("unhooked_backward", [](py::object engine, py::tuple args, py::dict kwargs) {
    return call_engine(engine.ptr(), args.ptr(), kwargs.ptr());
  });
  m.def("hook_memory_reads", raising([] {
          MethodHook<tolist>::install("TensorBase", "tolist");
          MethodHook<numpy>::install("TensorBase", "numpy");
          MethodHook<data_ptr>::install("TensorBase", "data_ptr");
        }));
  m.def("hook_constructors", raising([] {
          MethodHook<construct<kNew>, always>::install("TensorBase", kNew);
          MethodHook<construct<kNewTensor>, always>::install("TensorBase", kNewTensor);
          const py::object legacy = py::module_::import("torch").attr("FloatTensor");
          MethodHook<is_of_type, always>::install(py::type::of(legacy), "__instancecheck__");
        }));
  m.def("hook_seeding", raising([] {
          MethodHook<manual_seed>::install("Generator", "manual_seed");
          MethodHook<set_state>::install("Generator", "set_state");
          MethodHook<get_state>::install("Generator", "get_state");
        }));
  // Inside a transform, `function(generator)` is then called before each draw.
  m.def("hook_python_draws", raising([](py::object function) {
          python_draw = keep(std::move(function));
          const py::object type = py::module_::import("_random").attr("Random");
          MethodHook<will_draw<0>, is_in_transform_or_alone>::install(type, "random");
          MethodHook<will_draw<1>, is_in_transform_or_alone>::install(type, "getrandbits");
        }));
  m.def("hook_subscripts", raising(hook_subscripts));
}

}  // namespace torchext
