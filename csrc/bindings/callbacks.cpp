// The C++'s ways of calling back into Python.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "bindings/bindings.h"
#include "core/call_site.h"
#include "core/operators.h"
#include "transforms/ops/operator.h"
#include "transforms/value/host.h"

namespace torchext {
namespace {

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

// For Python that stands in for a kernel. A subclass has had its say on the user's own call.
class InKernel {
 public:
  InKernel() {
    if (outer_ == at::impl::ENABLED) {
      Overrides::set_disabled_state(at::impl::SUBCLASSES_DISABLED);
    }
  }
  InKernel(const InKernel&) = delete;
  ~InKernel() { Overrides::set_disabled_state(outer_); }

 private:
  using Overrides = at::impl::PythonTorchFunctionTLS;

  py::gil_scoped_acquire gil_;
  const at::impl::TorchFunctionDisabledState outer_ = Overrides::get_disabled_state();
};

// `function(*arguments)` gives the results, or NotImplemented.
Substitute to_substitute(py::object function) {
  if (function.is_none()) {
    return {};
  }
  return [function = keep(std::move(function))](const OperatorHandle& op, Stack& stack) {
    const InKernel in_kernel;
    const py::object results = function(*arguments_to_python(op, arguments_of(op, stack)));
    if (results.ptr() != Py_NotImplemented) {
      replace_arguments(op, stack, results);
    }
    return results.ptr() != Py_NotImplemented;
  };
}

Decomposition to_decomposition(py::object function) {
  const Substitute substitute = to_substitute(std::move(function));
  if (!substitute) {
    return {};
  }
  return [substitute](const OperatorHandle& op, Stack& stack) {
    const bool done = substitute(op, stack);
    TORCH_CHECK(done, "vmap: the decomposition of ", name_of(op), " declined its arguments");
  };
}

// `function(batch_size, randomness, in_dims, arguments)` gives the results and which of them are
// shared, or None.
OptionalRule to_optional_rule(py::object function) {
  if (function.is_none()) {
    return {};
  }
  return [function = keep(std::move(function))](Call& call) {
    const InKernel in_kernel;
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
    const py::error_scope pending;  // An exception may be on its way up.
    const auto [file, line] = find().cast<std::pair<std::string, int>>();
    return CallSite{file, line};
  };
  warn_at = [warn = keep(std::move(warn))](const std::string& message, const CallSite& site) {
    py::gil_scoped_acquire gil;
    warn(message, py::make_tuple(site.file, site.line));
  };
}

void connect_transforms(py::object callbacks) {
  static const py::handle python = keep(std::move(callbacks));
  host().start = [] { python.attr("start")(); };
  find_recipes = [](const OperatorHandle& op) {
    py::gil_scoped_acquire gil;
    const py::object found = python.attr("find_recipes")(name_of(op));
    return Recipes{to_rule(found.attr("rule")),
                   to_rule(found.attr("default_rule")),
                   to_optional_rule(found.attr("deferring_rule")),
                   to_decomposition(found.attr("decomposition")),
                   found.attr("faulty").cast<Faulty>(),
                   to_substitute(found.attr("differentiable_form")),
                   to_optional_rule(found.attr("sparse_rule"))};
  };
  host().run_loop = [](const OperatorHandle& op, Host::Body loop) {
    py::gil_scoped_acquire gil;
    const py::object started = python.attr("begin_loop")(name_of(op));
    {
      py::gil_scoped_release no_gil;
      loop();
    }
    python.attr("end_loop")(started);
  };
  host().abandon_run = [] {
    py::gil_scoped_acquire gil;
    python.attr("abandon_run")();
  };
  host().track_generator = [](const at::Generator& generator) {
    py::gil_scoped_acquire gil;
    return python.attr("track_generator")(generator).cast<bool>();
  };
  host().is_handling_signal = [] {
    py::gil_scoped_acquire gil;
    // A `python_error` may have left its exception with the interpreter, and must find it there.
    const py::error_scope pending;
    py::object type = py::reinterpret_borrow<py::object>(pending.type);
    try {
      throw;
    } catch (py::error_already_set& error) {
      type = error.type();
    } catch (python_error& error) {
      error.restore();
      type = PyErr_Occurred() ? py::error_already_set().type() : type;
    } catch (const std::exception&) {
      return false;
    }
    return type && python.attr("is_signal")(type).cast<bool>();
  };
  host().eagerly = [](Host::Body body) {
    py::gil_scoped_acquire gil;
    python.attr("call_eagerly")(py::cpp_function(raising([body] {
      py::gil_scoped_release no_gil;
      body();
    })));
  };
  host().tangent_from_backward = [](const OperatorHandle& op, Stack& stack) {
    const InKernel in_kernel;
    const py::tuple arguments = arguments_to_python(op, arguments_of(op, stack));
    replace_arguments(op, stack, python.attr("tangent_from_backward")(name_of(op), arguments));
  };
  host().without_gil = [](Host::Body body) {
    std::optional<py::gil_scoped_release> no_gil;
    if (PyGILState_Check()) {
      no_gil.emplace();
    }
    body();
  };
  host().push_adapted_hooks = [](FramePtr frame, FramePtr owner) {
    py::gil_scoped_acquire gil;
    python.attr("push_adapted_hooks")(std::move(frame), std::move(owner));
  };
}

}  // namespace

void bind_callbacks(py::module_& m) {
  py::enum_<Faulty>(m, "Faulty", py::module_local())
      .value("none", Faulty::kNever)
      .value("own_tangent", Faulty::kOwnTangent)
      .value("forward", Faulty::kForward)
      .value("all", Faulty::kAll);
  m.def("forget_operator",
        raising([](const std::string& name) { Operator::forget(find_operator(name)); }));
  m.def("names_with_rules", names_with_rules);
  m.def("connect_core", connect_core);
  m.def("connect_transforms", connect_transforms);
}

}  // namespace torchext
