// Forks, and the subsets that they open, as Python sees them. See Note [Subsets].
#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <list>

#include "bindings/bindings.h"
#include "transforms/vmap/alone.h"
#include "transforms/vmap/fork.h"
#include "transforms/vmap/narrowing.h"

namespace torchext {
namespace {

// A subset of each vmap level that has had any.
struct Subsets {
  // Those that an operator on `tensors` would run in. Empty if no level has had one.
  static std::optional<Subsets> of(const std::vector<Tensor>& tensors) {
    Subsets found;
    Stack stack(tensors.begin(), tensors.end());
    for (const Frame* frame = current_frame(); frame; frame = frame->parent.get()) {
      if (frame->level->narrowed) {
        VmapLevel& level = *VmapLevel::of(*frame->level);
        found.axes.push_back({level.shared(), level.subset_for(stack)});
      }
    }
    return found.axes.empty() ? std::nullopt : std::optional(std::move(found));
  }

  py::object run(py::object function, py::tuple args) const {
    std::list<VmapLevel::Reopened> subsets;
    for (const auto& [level, subset] : axes) {
      subsets.emplace_back(*level, subset);
    }
    return function(*args);
  }

  std::vector<Examples::Axis> axes;
};

// Every example's elements in turn, as Python numbers.
py::object read(const Examples& examples, size_t i) {
  examples.will_be_read();
  Descend below_all;
  const Tensor& values = examples.values(i);
  return py::cast(values.dim() == 1 ? values : values.flatten()).attr("tolist")();
}

// The plain values of tensor `i`, with one leading dimension for all the axes.
Tensor rows(const Examples& examples, size_t i) {
  examples.will_be_read();
  Descend below_all;
  return examples.values(i).detach().flatten(0, std::ssize(examples.axes) - 1).contiguous();
}

Tensor wrap_rows(const Examples& examples, Tensor rows) {
  if (examples.axes.size() > 1) {
    Descend below_all;
    rows = rows.unflatten(0, examples.sizes);
  }
  return examples.wrap(rows);
}

// A tensor that holds one Python number for each example: bools, ints or floats.
Tensor wrap_numbers(const Examples& examples, const py::list& numbers) {
  TORCH_CHECK(static_cast<int64_t>(numbers.size()) == c10::multiply_integers(examples.sizes));
  const auto filled = [&]<class T>() {
    const Tensor values = at::detail::empty_cpu(examples.sizes, c10::CppTypeToScalarType<T>());
    std::transform(numbers.begin(), numbers.end(), values.mutable_data_ptr<T>(),
                   [](py::handle number) { return number.cast<T>(); });
    return examples.wrap(values);
  };
  const py::object first = numbers[0];
  return PyBool_Check(first.ptr())   ? filled.operator()<bool>()
         : PyLong_Check(first.ptr()) ? filled.operator()<int64_t>()
                                     : filled.operator()<double>();
}

// A tensor as it is, or a bool, an int or a float as a plain one.
Tensor as_tensor(py::handle value) {
  if (THPVariable_Check(value.ptr())) {
    return THPVariable_Unpack(value.ptr());
  }
  const at::Scalar number = PyBool_Check(value.ptr())   ? at::Scalar(value.cast<bool>())
                            : PyLong_Check(value.ptr()) ? at::Scalar(value.cast<int64_t>())
                                                        : at::Scalar(value.cast<double>());
  return at::detail::scalar_tensor_static(number, number.type(), at::kCPU);
}

std::vector<Tensor> narrowed(const std::vector<Tensor>& tensors) {
  Stack stack(tensors.begin(), tensors.end());
  if (has_subsets(current_frame())) {
    narrow_together(stack, *current_frame());
  }
  std::vector<Tensor> results;
  for (IValue& value : stack) {
    results.push_back(std::move(value).toTensor());
  }
  return results;
}

// Whether `tensor` is for more examples than some open subset is.
bool is_wider(const Tensor& tensor) {
  const std::optional<Subsets> open = Subsets::of({});
  return open && std::ranges::any_of(open->axes, [&](const Examples::Axis& axis) {
           return subset_of(tensor, *axis.level) != axis.subset;
         });
}

// Whether that very object was there before some open subset was opened, as a new view was not.
bool predates_branch(const Tensor& tensor) {
  const std::optional<Subsets> open = Subsets::of({});
  return open && std::ranges::any_of(open->axes, [&](const Examples::Axis& axis) {
           const Wrapper* layer = layer_at(tensor, *axis.level);
           return subset_of(tensor, *axis.level) != axis.subset &&
                  (!layer || axis.level->predates_subset(*layer));
         });
}

}  // namespace

void bind_subsets(py::module_& m) {
  py::class_<Fork>(m, "Fork", py::module_local())
      .def_property_readonly("mask", &Fork::mask)
      .def("open", raising([](Fork& self, bool side) { self.open(side); }))
      .def_property_readonly("level", [](Fork& self) { return self.examples().axes.back().level; })
      .def("note_error", raising([](Fork& self) { self.examples().note_error(); }))
      .def("places", raising([](Fork& self, const Level& level, bool side) {
             return self.places(level, side);
           }))
      .def("close", &Fork::close)
      .def("forget_narrowed", &Fork::forget_narrowed)
      .def_static("widen", raising(Fork::widen))
      .def("merge",
           raising([](Fork& self, const Tensor& a, const Tensor& b) { return self.merge(a, b); }))
      .def("select", raising([](Fork& self, py::handle a, py::handle b) {
             return self.select(as_tensor(a), as_tensor(b));
           }))
      .def("split", raising([](Fork& self, const std::string& reason, const std::string& advice) {
             self.split(reason, advice);
           }));
  m.def("fork_on", raising(Fork::on));
  m.def("places_widened_by", raising([](py::handle node, const Level& level) {
          using namespace torch::autograd;
          return THPCppFunction_Check(node.ptr())
                     ? places_widened_by(*reinterpret_cast<THPCppFunction*>(node.ptr())->cdata,
                                         level)
                     : Tensor();
        }));

  py::class_<Examples>(m, "Examples", py::module_local())
      .def_property_readonly("count",
                             [](Examples& self) { return c10::multiply_integers(self.sizes); })
      .def_property_readonly("depth", [](const Examples& self) { return self.axes.size(); })
      .def_property_readonly("padded", &Examples::padded)
      .def("note_error", raising([](Examples& self) { self.note_error(); }))
      .def("read", raising(read))
      .def("rows", raising(rows))
      .def("wrap_rows", raising(wrap_rows))
      .def("note_copy", raising([](Examples& self, const Tensor& copy, const Tensor& source) {
             self.axes.at(0).level->view_copies.add(copy, source, {});
           }))
      .def("wrap", raising(wrap_numbers));
  m.def("examples_of",
        raising([](const std::vector<Tensor>& tensors) { return Examples(tensors); }));
  m.def("varies", raising([](const Tensor& tensor) {
          return any_layer(tensor, is_batched) && has_values(tensor) &&
                 innermost(tensor).numel() > 0;
        }));

  py::class_<Subsets>(m, "Subsets", py::module_local())
      .def("run", raising([](Subsets& self, py::object function, py::tuple args) {
             return self.run(function, args);
           }));
  m.def("subsets_for", Subsets::of);
  m.def("narrowed", raising(narrowed));
  m.def("is_wider", raising(is_wider));
  m.def("predates_branch", raising(predates_branch));

  m.def("watch_when_alone", raising(ExampleAlone::install));
  m.def("run_alone", raising([](bool may_draw, Seeds* seeds, py::object function, py::tuple args,
                                py::dict kwargs) {
          const auto scope = [&](auto&& body) { ExampleAlone::run(may_draw, seeds, body); };
          return call_inside(scope, function, args, kwargs);
        }));
}

}  // namespace torchext
