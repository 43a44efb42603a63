// The kinds of level, as Python sees them.
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/bindings.h"
#include "transforms/autograd/captures.h"
#include "transforms/autograd/derivative_level.h"
#include "transforms/functionalize/level.h"
#include "transforms/value/host.h"
#include "transforms/value/run.h"
#include "transforms/vmap/examples.h"
#include "transforms/vmap/narrowing.h"

namespace torchext {
namespace {

template <class Kind, class... Bases>
using LevelClass = py::class_<Kind, Bases..., std::shared_ptr<Kind>>;

// What Python wraps is for the examples of the open subset.
Tensor in_open_subset(Level& level, Tensor wrapped) {
  if (level.narrowed) {
    Wrapper::of(wrapped)->subset = VmapLevel::of(level)->subset_for({});
  }
  return wrapped;
}

Tensor as_argument(Tensor tensor) {
  OperatorWatch::note_use(tensor);
  Frame* frame = current_frame();
  drop_ended_levels(tensor, frame);
  DerivativeLevel::replace_if_adopted(tensor, frame);
  return tensor;
}

py::object wrap_input(Level& level, py::handle source, std::optional<int64_t> dim) {
  TORCH_CHECK_TYPE(THPVariable_Check(source.ptr()), level.name, ": expected a tensor");
  const Tensor& tensor = THPVariable_Unpack(source.ptr());
  refuse_inside_torch_func();
  Tensor value = as_argument(dim.value_or(0) ? tensor.movedim(*dim, 0) : tensor);
  if (dim == 0 && value.requires_grad() && c10::GradMode::is_enabled() &&
      (value.is_leaf() || VmapLevel::rules_accept(value))) {
    value = value.alias();  // A node for hooks to go on, which no other use of the tensor has.
  }
  return with_class_of(source, dim,
                       in_open_subset(level, level.wrap_input(value, dim.has_value())));
}

// A new level, and `leaves` with each tensor that has a dimension in `dims` wrapped for it.
py::tuple start_vmap(const py::list& leaves, const py::list& dims, SymInt size,
                     std::string_view randomness, std::optional<std::shared_ptr<Seeds>> seeds) {
  auto level = std::make_shared<VmapLevel>(std::move(size),
                                           randomness == "error"  ? Randomness::kError
                                           : randomness == "same" ? Randomness::kSame
                                                                  : Randomness::kDifferent,
                                           std::move(seeds).value_or(nullptr));
  py::list inputs(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    const bool mapped = !dims[i].is_none() && THPVariable_Check(leaves[i].ptr());
    inputs[i] =
        mapped ? wrap_input(*level, leaves[i], dims[i].cast<int64_t>()) : py::object(leaves[i]);
  }
  return py::make_tuple(std::move(level), std::move(inputs));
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

void check_whole(const Level& level, const Tensor& output) {
  TORCH_CHECK(!subset_of(output, level),
              "vmap: the function returns a tensor that a branch of cond or while_loop made for "
              "only some of the examples. Return it from that branch, and do not keep it aside.");
}

// In `leaves`, each tensor that has a dimension in `dims` becomes its value, if that is batched.
// Returns the positions of all the other leaves, and of subclasses.
py::list peel_batched(const VmapLevel& level, py::list leaves, const py::list& dims) {
  py::list others;
  for (size_t i = 0; i < leaves.size(); ++i) {
    const bool mapped = !dims[i].is_none() && THPVariable_Check(leaves[i].ptr());
    const Operand operand = mapped ? peel(level, THPVariable_Unpack(leaves[i].ptr())) : Operand();
    if (operand.batched && level.narrowed && !level.follows_first()) {
      check_whole(level, THPVariable_Unpack(leaves[i].ptr()));
    }
    if (operand.batched && THPVariable_CheckExact(leaves[i].ptr())) {
      leaves[i] = operand.value;
    } else {
      others.append(i);
    }
  }
  return others;
}

py::object run(Level& level, py::object function, py::tuple args, py::dict kwargs) {
  // Guarded by the GIL.
  static bool started = false;
  if (!started) {
    host().start();
    started = true;
  }
  const auto scope = [&](auto&& body) { run_in_level(level.shared_from_this(), body); };
  return call_inside(scope, function, args, kwargs);
}

py::object take_split(VmapLevel& level) {
  const std::optional<Split> split = level.splitter.take();
  if (!split) {
    return py::none();
  }
  const auto& [rows, subset] = split->keys;
  const Tensor places = subset ? subset->places() : Tensor();
  return py::make_tuple(subset && !places.defined() ? Tensor() : rows, places, split->reason,
                        split->advice, py::make_tuple(split->site.file, split->site.line));
}

// If the pending split is local to a call in the open subset: forgets it, and returns its keys.
Tensor take_local_split(VmapLevel& level) {
  const std::optional<Split>& split = level.splitter.pending();
  if (!split || !split->is_local || level.follows_first() || !level.is_open(split->keys.subset)) {
    return {};
  }
  return in_open_subset(level, wrap_fresh(level.shared(), level.splitter.take()->keys.rows, true));
}

// Each example's place among those of the open subset.
Tensor example_indices(VmapLevel& level) {
  const SymInt size = level.size_of(level.subset_for({}));
  Descend below_all;
  return in_open_subset(level, wrap_fresh(level.shared(), at::arange(size, at::kCPU), true));
}

// Whether each example is in the subset that the running backward pass was started in.
Tensor open_examples(VmapLevel& level) {
  const SubsetPtr subset = level.open_subset();
  return subset ? widen(at::ones({}, at::TensorOptions(at::kCPU).dtype(at::kBool)), level, subset,
                        nullptr)
                : Tensor();
}

// The sequence number of its value's node, if it has one. See Note [Skipped nodes].
std::optional<uint64_t> watch_node(VmapLevel& level, const Tensor& tensor, bool is_own) {
  const Wrapper* layer = layer_at(tensor, level);
  std::optional<uint64_t> first;
  for (const Tensor& value : layer && layer->batched()
                                 ? SkippedNodes::tracked_layers(layer->value())
                                 : std::vector<Tensor>()) {
    if (value.grad_fn()) {
      level.skipped_nodes.watch(value.grad_fn()->sequence_nr(), is_own);
      first = first.value_or(value.grad_fn()->sequence_nr());
    }
  }
  return first;
}

// Whether each example skips that node. Undefined if none does.
Tensor skipping(VmapLevel& level, uint64_t node) {
  const auto [rows, subset] = level.skipped_nodes.skipping(node);
  return rows.defined() ? wrap_along({{level.shared(), subset}}, rows, /*drawn=*/false) : Tensor();
}

void bind_vmap(py::module_& m) {
  py::enum_<Randomness>(m, "Randomness", py::module_local())
      .value("error", Randomness::kError)
      .value("same", Randomness::kSame)
      .value("different", Randomness::kDifferent);
  py::class_<Seeds, std::shared_ptr<Seeds>>(m, "Seeds", py::module_local()).def(py::init());
  py::class_<Tape, std::shared_ptr<Tape>>(m, "Tape", py::module_local())
      .def(py::init())
      .def("play", &Tape::play);
  LevelClass<VmapLevel, Level>(m, "VmapLevel", py::module_local())
      .def_property_readonly("batch_size",
                             [](VmapLevel& self) { return self.size_of(self.subset_for({})); })
      .def_property_readonly("randomness", [](VmapLevel& self) { return self.randomness; })
      .def_readonly("has_read_draws", &VmapLevel::has_read_draws)
      .def_property_readonly("narrowed", [](VmapLevel& self) { return self.narrowed.load(); })
      .def_readonly("placeholder_reads", &VmapLevel::placeholder_reads)
      .def_readwrite("flipped_reads", &VmapLevel::flipped_reads)
      .def_readwrite("tape", &VmapLevel::tape)
      .def_property_readonly("has_written", [](VmapLevel& self) { return !self.undo_log.empty(); })
      .def_property_readonly("irreversible_write",
                             [](VmapLevel& self) { return self.undo_log.irreversible(); })
      .def("undo_writes",
           raising([](VmapLevel& self) { self.undo_log.undo(self.has_followed_to_end); }))
      .def_property_readonly("written", [](VmapLevel& self) { return self.undo_log.targets(); })
      .def("revoke_writes",
           [](VmapLevel& self, const std::vector<Tensor>& tensors) {
             return self.undo_log.revoke(tensors);
           })
      .def("rewind_generators", raising([](VmapLevel& self) { self.seeds->rewind(); }))
      .def("note_error", raising([](VmapLevel& self) { self.note_error(); }))
      .def("check_skipped_nodes",
           raising([](VmapLevel& self, const std::vector<Tensor>& outputs, bool are_all) {
             self.check_skipped_nodes(outputs, are_all);
           }))
      .def("watch_node", raising(watch_node))
      .def("skipping", raising(skipping))
      .def("open_examples", raising(open_examples))
      .def("example_indices", raising(example_indices))
      .def_readonly("has_drawn", &VmapLevel::has_drawn)
      .def_readonly("has_merged_history", &VmapLevel::has_merged_history)
      .def_readonly("has_read", &VmapLevel::has_read)
      .def_readonly("operators", &VmapLevel::operators)
      .def_readonly("operators_of_loop", &VmapLevel::operators_of_loop)
      .def_readwrite("may_follow_first", &VmapLevel::may_follow_first)
      .def_readonly("has_followed_to_end", &VmapLevel::has_followed_to_end)
      .def_property_readonly("follows_first", &VmapLevel::follows_first)
      .def("shares_draws", &VmapLevel::shares_draws)
      .def_property_readonly("can_split", [](VmapLevel& self) { return self.splitter.can_split(); })
      .def_readwrite("runs_singly", &VmapLevel::runs_singly)
      .def("run_repeatable", raising([](VmapLevel& self, py::object function) {
             py::object result;
             self.run_repeatable([&] { result = function(); });
             return result;
           }))
      .def("disagree",
           raising([](VmapLevel& self, const std::string& reason, const std::string& advice) {
             self.disagree({{}, reason, advice});
           }))
      .def("take_local_split", raising(take_local_split))
      .def("split", raising([](VmapLevel& self, const std::string& reason,
                               const std::string& advice) { self.splitter.split(reason, advice); }))
      .def_readonly("refused_memory", &VmapLevel::refused_memory)
      .def("take_split", raising(take_split))
      .def("peel_batched", raising([](VmapLevel& self, py::list leaves, const py::list& dims) {
             return peel_batched(self, std::move(leaves), dims);
           }));
  m.def("start_vmap", raising(start_vmap));
  m.def("common_size", raising(common_size));
}

}  // namespace

void bind_levels(py::module_& m) {
  LevelClass<Level>(m, "Level", py::module_local())
      .def_readonly("id", &Level::id)
      .def_readonly("name", &Level::name)
      .def_property_readonly("running", &Level::running)
      .def("wrap_input", raising(wrap_input))
      .def("wrap", raising([](Level& self, const Tensor& value, bool batched) {
             return in_open_subset(self, wrap_fresh(self.shared_from_this(), value, batched));
           }))
      .def("peel", raising([](Level& self, const Tensor& tensor) {
             const Operand operand = peel(self, tensor);
             return std::pair(operand.value, operand.batched);
           }))
      .def("refuse", raising([](Level& self, std::string message) { self.refuse(message); }))
      .def("note_refusal", &Level::note_refusal)
      .def("run", raising(run));

  m.def("has_crossed_no_grad", raising(has_crossed_no_grad));
  m.def("as_argument", raising(as_argument));
  py::class_<Adopted, std::shared_ptr<Adopted>>(m, "Adopted", py::module_local());
  LevelClass<DerivativeLevel, Level>(m, "DerivativeLevel", py::module_local())
      .def("take_adopted", &DerivativeLevel::take_adopted)
      .def("note_function", raising([](DerivativeLevel& self, const std::vector<Tensor>& outputs,
                                       bool inherits) { self.note_function(outputs, inherits); }));
  LevelClass<GradLevel, DerivativeLevel>(m, "GradLevel", py::module_local()).def(py::init());
  LevelClass<JvpLevel, DerivativeLevel>(m, "JvpLevel", py::module_local()).def(py::init());

  LevelClass<FunctionalizeLevel, Level>(m, "FunctionalizeLevel", py::module_local())
      .def(py::init<bool>(), py::arg("keep_views"))
      .def("has_changed",
           raising([](FunctionalizeLevel& self, const Tensor& wrapped, const Tensor& input) {
             return self.has_changed(wrapped, input);
           }))
      .def("write_back", raising([](FunctionalizeLevel& self, const Tensor& wrapped,
                                    const Tensor& input) { self.write_back(wrapped, input); }));
  bind_vmap(m);
}

}  // namespace torchext
