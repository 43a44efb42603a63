// The Python module. It also gives the C++ its ways of calling back into Python.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include "autocast/cache.h"
#include "autocast/region.h"
#include "core/call_site.h"
#include "core/carried.h"
#include "fallback/mode.h"
#include "transforms/front.h"
#include "transforms/functional.h"
#include "transforms/host.h"
#include "transforms/inner_autograd.h"
#include "transforms/layers.h"
#include "transforms/random.h"

namespace py = pybind11;

namespace torchext {
namespace {

// Python objects that C++ keeps are never released: it may outlive the interpreter.
py::handle keep(py::object object) {
  return object.release();
}

// ---- Boxed values

py::object to_python(const IValue& value, const c10::Argument& argument) {
  if (value.isInt()) {
    const auto optional = argument.real_type()->cast<c10::OptionalType>();
    switch ((optional ? optional->getElementType() : argument.real_type())->kind()) {
      case c10::TypeKind::ScalarTypeType:
        return py::cast(value.toScalarType());
      case c10::TypeKind::LayoutType:
        return py::reinterpret_borrow<py::object>(
            reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout())));
      case c10::TypeKind::MemoryFormatType:
        return py::cast(value.toMemoryFormat());
      default:
        break;
    }
  }
  return torch::jit::toPyObject(value);
}

// `results` is as the operator would return them: None, one value, or a sequence.
Stack from_python(const OperatorHandle& op, const py::object& results) {
  const auto& returns = op.schema().returns();
  Stack stack;
  for (size_t i = 0; i < returns.size(); ++i) {
    const py::object result = returns.size() == 1 ? results : py::object(results[py::int_(i)]);
    stack.push_back(torch::jit::toIValue(result, returns[i].real_type()));
  }
  return stack;
}

py::tuple arguments_to_python(const OperatorHandle& op, Values arguments) {
  py::tuple converted(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    converted[i] = to_python(arguments[i], op.schema().arguments()[i]);
  }
  return converted;
}

void replace_arguments(const OperatorHandle& op, Stack& stack, const py::object& results) {
  Stack converted = from_python(op, results);
  torch::jit::drop(stack, op.schema().arguments().size());
  std::ranges::move(converted, std::back_inserter(stack));
}

// `function(*arguments)` gives the results, or NotImplemented.
Substitute to_substitute(py::object function) {
  if (function.is_none()) {
    return {};
  }
  return [function = keep(std::move(function))](const OperatorHandle& op, Stack& stack) {
    py::gil_scoped_acquire gil;
    const py::object results = function(*arguments_to_python(op, arguments_of(op, stack)));
    if (results.ptr() != Py_NotImplemented) {
      replace_arguments(op, stack, results);
    }
    return results.ptr() != Py_NotImplemented;
  };
}

Decomposition to_decomposition(py::object function) {
  const Substitute substitute = to_substitute(std::move(function));
  return substitute ? Decomposition(substitute) : Decomposition();
}

// `function(batch_size, randomness, in_dims, arguments)` gives the results and which of them are
// shared, or None.
OptionalRule to_optional_rule(py::object function) {
  if (function.is_none()) {
    return {};
  }
  return [function = keep(std::move(function))](Call& call) {
    py::gil_scoped_acquire gil;
    const auto dim_of = [](const Operand& x) {
      return x.batched ? py::object(py::int_(0)) : py::none();
    };
    py::tuple in_dims(call.arity()), arguments(call.arity());
    for (size_t i = 0; i < call.arity(); ++i) {
      if (is_list_of_tensors(call[i])) {
        py::list dims, values;
        for (const Operand& operand : call.operands(i)) {
          dims.append(dim_of(operand));
          values.append(operand.value);
        }
        in_dims[i] = dims;
        arguments[i] = values;
      } else {
        in_dims[i] = dim_of(call.operand(i));
        arguments[i] = to_python(call.is_tensor(i) ? IValue(call.operand(i).value) : call[i],
                                 call.op.schema().arguments()[i]);
      }
    }
    const py::object answer = function(call.batch_size, call.randomness, in_dims, arguments);
    if (answer.is_none()) {
      return false;
    }
    call.returns_all(from_python(call.op, answer[py::int_(0)]));
    for (const py::handle shared : answer[py::int_(1)]) {
      call.share_result(shared.cast<size_t>());
    }
    return true;
  };
}

// The same, where None asks for the loop.
Rule to_rule(py::object function) {
  OptionalRule rule = to_optional_rule(std::move(function));
  return rule ? Rule([rule](Call& call) { rule(call) ? void() : call.loop(); }) : Rule();
}

// ---- Callbacks

void connect_core(py::object find, py::object warn) {
  find_call_site = [find = keep(std::move(find))] {
    py::gil_scoped_acquire gil;
    const auto [file, line] = find().cast<std::pair<std::string, int>>();
    return CallSite{file, line};
  };
  warn_at = [warn = keep(std::move(warn))](const std::string& message, const CallSite& site) {
    py::gil_scoped_acquire gil;
    warn(message, py::make_tuple(site.file, site.line));
  };
}

// Python holds frames and levels through these, as pybind11 cannot hold an `intrusive_ptr`'s
// target by its own count.
struct PyLevel {
  LevelPtr level;
};
struct PyFrame {
  FramePtr frame;
};

void connect_transforms(py::object callbacks) {
  const py::handle python = keep(std::move(callbacks));
  host().find_recipes = [python](const OperatorHandle& op) {
    py::gil_scoped_acquire gil;
    const py::object found = python.attr("find_recipes")(name_of(op));
    return Recipes{to_rule(found.attr("rule")),
                   to_rule(found.attr("default_rule")),
                   to_optional_rule(found.attr("deferring_rule")),
                   to_decomposition(found.attr("decomposition")),
                   found.attr("faulty").cast<Faulty>(),
                   to_substitute(found.attr("differentiable_form"))};
  };
  host().run_loop = [python](const OperatorHandle& op, const std::function<void()>& loop) {
    py::gil_scoped_acquire gil;
    const py::object started = python.attr("begin_loop")(name_of(op));
    {
      py::gil_scoped_release no_gil;
      loop();
    }
    python.attr("end_loop")(started);
  };
  host().abandon_run = [python] {
    py::gil_scoped_acquire gil;
    python.attr("abandon_run")();
  };
  host().subscript_is_store = [python]() -> std::optional<bool> {
    // torch keeps the GIL while it applies an index, and drops it for `item()` and `__index__`.
    return PyGILState_Check() ? python.attr("subscript_is_store")().cast<std::optional<bool>>()
                              : std::nullopt;
  };
  host().tangent_from_backward = [python](const OperatorHandle& op, Stack& stack) {
    py::gil_scoped_acquire gil;
    const py::tuple arguments = arguments_to_python(op, arguments_of(op, stack));
    replace_arguments(op, stack, python.attr("tangent_from_backward")(name_of(op), arguments));
  };
  host().without_gil = [](const std::function<void()>& body) {
    std::optional<py::gil_scoped_release> no_gil;
    if (PyGILState_Check()) {
      no_gil.emplace();
    }
    body();
  };
  host().push_adapted_hooks = [python](FramePtr frame, FramePtr owner) {
    py::gil_scoped_acquire gil;
    python.attr("push_adapted_hooks")(
        PyFrame{std::move(frame)}, owner ? std::optional(PyFrame{std::move(owner)}) : std::nullopt);
  };
}

// ---- Transforms

py::object call(py::handle function, py::handle args, py::handle kwargs) {
  PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs ? kwargs.ptr() : nullptr);
  if (!result) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

Tensor settled(Tensor tensor) {
  drop_ended_levels(tensor, current_frame());
  return tensor;
}

Tensor wrap_input(const LevelPtr& level, const Tensor& tensor, std::optional<int64_t> dim) {
  Tensor value = dim.value_or(0) ? tensor.movedim(*dim, 0) : settled(tensor);
  if (dim && value.requires_grad() && value.is_leaf() && c10::GradMode::is_enabled()) {
    value = value.alias();  // A node for hooks to go on.
  }
  Tensor wrapped = wrap_outsider(level, value, dim.has_value());
  if (!level->differentiates()) {
    connect_input(wrapped, value);
  } else if (level->kind == Transform::kGrad) {
    wrapped.set_requires_grad(true);
  }
  return wrapped;
}

Operand peel(const Level& level, const Tensor& tensor) {
  const Wrapper* wrapper = Wrapper::of(tensor, level);
  Operand operand = wrapper ? Operand{wrapper->inner(), wrapper->batched()} : Operand{tensor};
  // A tensor of a transform that ended inside this one may hide one of ours.
  if (const Wrapper* other = Wrapper::of(tensor);
      other && !wrapper && !other->level()->running() && !other->batched()) {
    return peel(level, other->inner());
  }
  return operand;
}

template <class Function>
auto raising(Function function) {
  return torch::wrap_pybind_function(function);
}

void bind_levels(py::module_& m) {
  py::enum_<Randomness>(m, "Randomness", py::module_local())
      .value("error", Randomness::kError)
      .value("same", Randomness::kSame)
      .value("different", Randomness::kDifferent);
  py::enum_<Deferral>(m, "Deferral", py::module_local())
      .value("none", Deferral::kNone)
      .value("large", Deferral::kLarge)
      .value("all", Deferral::kAll);
  py::enum_<Faulty>(m, "Faulty", py::module_local())
      .value("none", Faulty::kNone)
      .value("forward", Faulty::kForward)
      .value("all", Faulty::kAll);
  py::class_<Seeds, std::shared_ptr<Seeds>>(m, "Seeds", py::module_local()).def(py::init());

  py::class_<PyLevel>(m, "Level", py::module_local())
      .def_property_readonly("id", [](PyLevel& self) { return self.level->id; })
      .def_property_readonly("kind", [](PyLevel& self) { return self.level->name(); })
      .def_property_readonly("running", [](PyLevel& self) { return self.level->running(); })
      .def_property_readonly("batch_size", [](PyLevel& self) { return self.level->batch_size; })
      .def_property_readonly("randomness", [](PyLevel& self) { return self.level->randomness; })
      .def_property_readonly("outside_write",
                             [](PyLevel& self) { return self.level->outside_write; })
      .def("take_split",
           [](PyLevel& self, bool returned) -> py::object {
             auto split = std::exchange(self.level->split, std::nullopt);
             if (!split && returned) {
               split = self.level->failure;
             }
             if (!split) {
               return py::none();
             }
             return py::make_tuple(split->keys, split->reason,
                                   py::make_tuple(split->site.file, split->site.line));
           })
      .def("wrap_input",
           raising([](PyLevel& self, const Tensor& tensor, std::optional<int64_t> dim) {
             return wrap_input(self.level, tensor, dim);
           }))
      // Leaves alone whatever has no dimension or is no tensor.
      .def("wrap_inputs", raising([](PyLevel& self, const py::list& leaves, const py::list& dims) {
             py::list inputs(leaves.size());
             for (size_t i = 0; i < leaves.size(); ++i) {
               const bool mapped = !dims[i].is_none() && THPVariable_Check(leaves[i].ptr());
               inputs[i] =
                   mapped ? py::cast(wrap_input(self.level, THPVariable_Unpack(leaves[i].ptr()),
                                                dims[i].cast<int64_t>()))
                          : py::object(leaves[i]);
             }
             return inputs;
           }))
      .def("wrap", raising([](PyLevel& self, const Tensor& value, bool batched) {
             return wrap_fresh(self.level, value, batched);
           }))
      .def("peel", raising([](PyLevel& self, const Tensor& tensor) {
             const Operand operand = peel(*self.level, tensor);
             return std::pair(operand.value, operand.batched);
           }))
      .def("has_changed", raising([](PyLevel& self, const Tensor& wrapped, const Tensor& input) {
             return has_changed(*Wrapper::of(wrapped), input);
           }))
      .def("write_back", raising([](PyLevel& self, const Tensor& wrapped, const Tensor& input) {
             write_back(*Wrapper::of(wrapped), input);
           }))
      .def("run", raising([](PyLevel& self, py::object function, py::tuple args, py::dict kwargs) {
             py::object result;
             // Only the first run of a level is the mapped function's, which can be repeated.
             const auto done = c10::make_scope_exit([&] { self.level->splittable = false; });
             run_in_level(self.level, [&] { result = call(function, args, kwargs); });
             return result;
           }));

  m.def("vmap_level", [](SymInt size, Randomness randomness, std::shared_ptr<Seeds> seeds) {
    auto level = c10::make_intrusive<Level>(Transform::kVmap);
    level->batch_size = std::move(size);
    level->randomness = randomness;
    if ((level->seeds = std::move(seeds))) {
      rewind(*level->seeds);
    }
    level->splittable = true;
    return PyLevel{std::move(level)};
  });
  m.def("grad_level", [] { return PyLevel{c10::make_intrusive<Level>(Transform::kGrad)}; });
  m.def("jvp_level", [] { return PyLevel{c10::make_intrusive<Level>(Transform::kJvp)}; });
  m.def("functionalize_level", [](bool keep_views) {
    auto level = c10::make_intrusive<Level>(Transform::kFunctionalize);
    level->keep_views = keep_views;
    return PyLevel{std::move(level)};
  });

  const auto to_python_frame = [](Frame* frame) {
    return frame ? std::optional(PyFrame{FramePtr::reclaim_copy(frame)}) : std::nullopt;
  };
  py::class_<PyFrame>(m, "Frame", py::module_local())
      .def_property_readonly("level", [](PyFrame& self) { return PyLevel{self.frame->level}; })
      .def_property_readonly(
          "parent", [=](PyFrame& self) { return to_python_frame(self.frame->parent.get()); })
      .def_property_readonly("grad_mode", [](PyFrame& self) { return self.frame->grad_mode; })
      .def_property_readonly("fw_grad_mode",
                             [](PyFrame& self) { return self.frame->fw_grad_mode; });
  // For the innermost level. Returns what it was, or None if that is no outermost vmap.
  m.def("exchange_deferral", [](Deferral deferral) {
    const Frame* frame = current_frame();
    return frame && frame->level->is_vmap() && !frame->parent
               ? std::optional(std::exchange(frame->level->deferral, deferral))
               : std::nullopt;
  });
  m.def("current_frame", [=] { return to_python_frame(current_frame()); });
  m.def("run_in_frame", raising([](const PyFrame* frame, py::object function, py::tuple args) {
          py::object result;
          run_in_frame(frame ? frame->frame : FramePtr(),
                       [&] { result = call(function, args, {}); });
          return result;
        }));
  m.def("run_with_adapted_hooks",
        raising([](py::object function) { run_with_adapted_hooks([&] { function(); }); }));
  m.def("run_without_autograd", raising([](py::object function) {
          py::object result;
          run_without_autograd([&] { result = function(); });
          return result;
        }));
}

// `loop_fallback`'s settings. None stands for the default.
void bind_loop_settings(py::module_& m) {
  static const Carried<std::shared_ptr<PyObject>> settings("torchext.loops");
  m.def("loop_settings", [] {
    return settings.get() ? py::reinterpret_borrow<py::object>(settings.get()->get()) : py::none();
  });
  m.def("set_loop_settings", [](py::object value) {
    // The last holder may be one of autograd's threads, or a thread that outlives Python.
    const auto release = [](PyObject* object) {
      if (Py_IsInitialized()) {
        py::gil_scoped_acquire gil;
        Py_DECREF(object);
      }
    };
    settings.set(value.is_none()
                     ? std::nullopt
                     : std::optional(std::shared_ptr<PyObject>(value.release().ptr(), release)));
  });
}

void bind_wrappers(py::module_& m) {
  m.attr("NO_MEMORY") = kNoMemory;
  m.def("level_of", [](const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor);
    return wrapper ? std::optional(PyLevel{wrapper->level()}) : std::nullopt;
  });
  m.def("innermost", raising([](const Tensor& tensor) { return innermost(tensor); }));
  m.def("settled", raising([](const Tensor& tensor) { return settled(tensor); }));
  m.def("tangent_of", raising([](const Tensor& tensor) { return tensor._fw_grad(/*level=*/0); }));
  m.def("derivatives_of", raising([](const std::vector<Tensor>& tensors) {
          bool reverse = false, forward = false;
          for (const Tensor& tensor : tensors) {
            reverse = reverse || may_need_gradient(tensor);
            forward = forward || any_layer(tensor, has_tangent);
          }
          return std::pair(reverse, forward);
        }));
  py::class_<Layers>(m, "Layers", py::module_local())
      .def(py::init<const Tensor&>())
      .def("around", raising([](Layers& self, const Tensor& data) { return self.around(data); }));
  m.def("forget_operator",
        raising([](const std::string& name) { Operator::forget(find_operator(name)); }));
  m.def("names_with_rules", names_with_rules);
}

// ---- Autocast and the autograd fallback

void bind_autocast(py::module_& m) {
  using namespace autocast;
  py::enum_<Cast>(m, "Cast", py::module_local())
      .value("lower_precision", Cast::kLowerPrecision)
      .value("float32", Cast::kFloat32)
      .value("float32_dtype_argument", Cast::kFloat32DtypeArgument)
      .value("float32_overload", Cast::kFloat32Overload)
      .value("promote", Cast::kPromote)
      .value("banned", Cast::kBanned)
      .value("unchanged", Cast::kUnchanged);
  py::class_<Policy, std::shared_ptr<Policy>>(m, "Policy", py::module_local())
      .def(py::init())
      .def("set", [](Policy& self, const std::string& op, Cast cast, std::string detail) {
        self.set(op, {cast, std::move(detail)});
      });
  const auto slot_of = [](Region& region, const std::string& device) -> auto& {
    return region.policies.at(std::ranges::find(kDevices, at::Device(device).type()) -
                              kDevices.begin());
  };
  py::class_<Region>(m, "Region", py::module_local())
      .def_readwrite("keeps_cache", &Region::keeps_cache)
      .def_readwrite("detects_overflow", &Region::detects_overflow)
      .def("has_policy",
           [=](Region& self, const std::string& device) { return bool(slot_of(self, device)); })
      .def("set_policy",
           [=](Region& self, const std::string& device, std::shared_ptr<Policy> policy) {
             slot_of(self, device) = std::move(policy);
           });
  m.def("copy_region", [] { return current_region() ? *current_region() : Region(); });
  m.def("exchange_region", exchange_region);
  m.def("clear_cache", [] {
    cache().clear();
    cache().reset_counts();
  });
  m.def("cache_info", [] {
    const CastCache::Info info = cache().info();
    return std::tuple(info.hits, info.misses, info.bytes);
  });
}

void bind_fallback(py::module_& m) {
  py::enum_<fallback::Mode>(m, "FallbackMode", py::module_local())
      .value("nothing", fallback::Mode::kNothing)
      .value("warn", fallback::Mode::kWarn)
      .value("error", fallback::Mode::kError);
  m.def("fallback_mode", fallback::current_mode);
  m.def("set_fallback_mode", fallback::set_mode);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  m.def("connect_core", connect_core);
  m.def("connect_transforms", connect_transforms);
  m.def("install_transforms", raising([] {
          fallback::install_for_levels();
          install_transforms();
        }));
  m.def("install_autocast", raising([] { autocast::install(); }));
  m.def("install_fallback", raising([] { fallback::install(); }));
  // Leaves a class subscriptable, but not a sequence to C code, which Python cannot express.
  m.def("deny_being_a_sequence", [](py::type type) {
    reinterpret_cast<PyTypeObject*>(type.ptr())->tp_as_sequence->sq_item = nullptr;
  });
  bind_levels(m);
  bind_loop_settings(m);
  bind_wrappers(m);
  bind_autocast(m);
  bind_fallback(m);
}

}  // namespace torchext
