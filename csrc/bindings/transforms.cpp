// Levels, frames and wrappers, as Python sees them.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/bindings.h"
#include "core/carried.h"
#include "core/operators.h"
#include "transforms/adapted_hooks.h"
#include "transforms/functional.h"
#include "transforms/host.h"
#include "transforms/inner_autograd.h"
#include "transforms/layers.h"
#include "transforms/level_autograd.h"
#include "transforms/random.h"
#include "transforms/run.h"

namespace torchext {
namespace {

struct PyLevel {
  LevelPtr level;
};

PyLevel make_level(Transform kind) {
  // Guarded by the GIL.
  static bool started = false;
  if (!started) {
    host().start();
    started = true;
  }
  return {c10::make_intrusive<Level>(kind)};
}

py::object call(py::handle function, py::handle args, py::handle kwargs) {
  return steal_or_throw(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()));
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

// A new level, and `leaves` with each tensor that has a dimension in `dims` wrapped for it.
py::tuple start_vmap(const py::list& leaves, const py::list& dims, SymInt size,
                     std::string_view randomness, std::optional<std::shared_ptr<Seeds>> seeds) {
  PyLevel made = make_level(Transform::kVmap);
  Level& level = *made.level;
  level.batch_size = std::move(size);
  level.randomness = randomness == "error"  ? Randomness::kError
                     : randomness == "same" ? Randomness::kSame
                                            : Randomness::kDifferent;
  if (seeds) {
    level.seeds = std::move(*seeds);
    rewind(*level.seeds);
  }
  level.splittable = true;
  py::list inputs(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    const bool mapped = !dims[i].is_none() && THPVariable_Check(leaves[i].ptr());
    inputs[i] = mapped ? py::cast(wrap_input(made.level, THPVariable_Unpack(leaves[i].ptr()),
                                             dims[i].cast<int64_t>()))
                       : py::object(leaves[i]);
  }
  return py::make_tuple(std::move(made), std::move(inputs));
}

py::object run(const LevelPtr& level, py::handle function, py::handle args, py::handle kwargs) {
  // Only the first run of a level is the mapped function's, which can be repeated.
  const bool first = level->splittable;
  const auto done = c10::make_scope_exit([&] { level->splittable = false; });
  py::object result;
  run_in_level(level, [&] { result = call(function, args, kwargs); });
  if (first && (level->split || level->failure)) {
    // The function caught our signal, or an error that may be one example's alone.
    level->split = level->split ? level->split : level->failure;
    host().abandon_run();
  }
  return result;
}

Operand peel(const Level& level, const Tensor& tensor) {
  // A tensor of a transform that ended inside this one may hide one of ours.
  if (const Wrapper* other = Wrapper::of(tensor);
      other && other->level().get() != &level && !other->level()->running() && !other->batched()) {
    return peel(level, other->inner());
  }
  return operand_of(tensor, level);
}

// The size that `leaves` have along their `dims`. None unless all that are mapped are tensors that
// agree on one.
std::optional<SymInt> common_size(const py::list& leaves, const py::list& dims) {
  std::optional<SymInt> size;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (dims[i].is_none()) {
      continue;
    }
    int overflow = 0;
    const int64_t dim = PyLong_AsLongLongAndOverflow(dims[i].ptr(), &overflow);
    if (overflow || !THPVariable_Check(leaves[i].ptr())) {
      return std::nullopt;
    }
    const Tensor& tensor = THPVariable_Unpack(leaves[i].ptr());
    if (dim < -tensor.dim() || dim >= tensor.dim() || tensor.is_nested() ||
        (size && *size != tensor.sym_size(dim))) {
      return std::nullopt;
    }
    size = size ? size : tensor.sym_size(dim);
  }
  return size;
}

// In `leaves`, each tensor that has a dimension in `dims` becomes its value, if that is batched.
// Returns the positions of all the other leaves.
py::list peel_batched(const Level& level, py::list leaves, const py::list& dims) {
  py::list others;
  for (size_t i = 0; i < leaves.size(); ++i) {
    const bool mapped = !dims[i].is_none() && THPVariable_Check(leaves[i].ptr());
    const Operand operand = mapped ? peel(level, THPVariable_Unpack(leaves[i].ptr())) : Operand();
    if (operand.batched) {
      leaves[i] = operand.value;
    } else {
      others.append(i);
    }
  }
  return others;
}

const Wrapper& argument_of(const Level& level, const Tensor& wrapped) {
  const Wrapper* wrapper = Wrapper::of(wrapped, level);
  TORCH_CHECK(wrapper && !wrapper->fresh, level.name(),
              ": an argument was swapped for another tensor, which cannot be repeated on the "
              "caller's. Use copy_().");
  return *wrapper;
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
           [](PyLevel& self) -> py::object {
             const auto split = std::exchange(self.level->split, std::nullopt);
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
      .def("wrap", raising([](PyLevel& self, const Tensor& value, bool batched) {
             return wrap_fresh(self.level, value, batched);
           }))
      .def("peel", raising([](PyLevel& self, const Tensor& tensor) {
             const Operand operand = peel(*self.level, tensor);
             return std::pair(operand.value, operand.batched);
           }))
      .def("peel_batched", raising([](PyLevel& self, py::list leaves, const py::list& dims) {
             return peel_batched(*self.level, std::move(leaves), dims);
           }))
      .def("has_changed", raising([](PyLevel& self, const Tensor& wrapped, const Tensor& input) {
             return has_changed(argument_of(*self.level, wrapped), input);
           }))
      .def("write_back", raising([](PyLevel& self, const Tensor& wrapped, const Tensor& input) {
             write_back(argument_of(*self.level, wrapped), input);
           }))
      .def("run", raising([](PyLevel& self, py::object function, py::tuple args, py::dict kwargs) {
             return run(self.level, function, args, kwargs);
           }));

  m.def("start_vmap", raising(start_vmap));
  m.def("common_size", raising(common_size));
  m.def("grad_level", [] { return make_level(Transform::kGrad); });
  m.def("jvp_level", [] { return make_level(Transform::kJvp); });
  m.def("functionalize_level", [](bool keep_views) {
    PyLevel made = make_level(Transform::kFunctionalize);
    made.level->keep_views = keep_views;
    return made;
  });
}

void bind_frames(py::module_& m) {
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

}  // namespace

void bind_transforms(py::module_& m) {
  bind_levels(m);
  bind_frames(m);
  bind_loop_settings(m);
  bind_wrappers(m);
}

}  // namespace torchext
