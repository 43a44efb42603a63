#include "transforms/ops/back.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/variable.h>

namespace torchext {
namespace {

using torch::autograd::ViewFunc;
using torch::autograd::ViewInfo;
using Reshape = std::function<Tensor(const Tensor&)>;

struct Steps final : ViewFunc {
  explicit Steps(Reshape replay) : replay(std::move(replay)) {}

  Tensor operator()(const Tensor& base) const override { return replay(base); }

  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<SymInt>>,
                                          std::optional<std::vector<Tensor>>) const override {
    return std::make_unique<Steps>(replay);
  }

  const Reshape replay;
};

Reshape then(Reshape first, Reshape second) {
  return [first, second](const Tensor& tensor) { return second(first(tensor)); };
}

// Autograd replays the steps from a base to its view, and either end may be what is reshaped.
void keep_views_replayable(const Step& step, const Tensor& self, const OperatorHandle& twin) {
  if (self.unsafeGetTensorImpl()->version_counter().unique()) {
    return;  // A view shares its base's.
  }
  const Reshape redo = [twin, rest = Stack(step.arguments().begin() + 1, step.arguments().end())](
                           const Tensor& tensor) {
    Stack stack(rest);
    stack.insert(stack.begin(), tensor);
    twin.callBoxed(&stack);
    return stack.back().toTensor();
  };
  const std::string& name = twin.operator_name().name;
  Reshape undo = redo;
  if (name.ends_with("squeeze")) {
    undo = [sizes = self.sym_sizes().vec()](const Tensor& t) { return t.view_symint(sizes); };
  } else if (name != "aten::t" && name != "aten::transpose") {
    undo = [name](const Tensor&) -> Tensor {
      TORCH_CHECK(false, "torchext: a view cannot be differentiated after ", name,
                  "_ has changed it or its base. Use the out-of-place operator.");
    };
  }
  const auto adapt = [&](const ViewInfo& of_view, bool is_own) {
    auto& info = const_cast<ViewInfo&>(of_view);
    if (!info.has_view_fn() || !(is_own || info.base_.is_same(self))) {
      return;
    }
    const Reshape old = [steps = std::shared_ptr(std::move(info.view_fn_))](const Tensor& base) {
      return (*steps)(base);
    };
    info.view_fn_ = std::make_unique<Steps>(is_own ? then(old, redo) : then(undo, old));
    info.rev_view_fn_ = is_own ? then(undo, info.rev_view_fn_) : then(info.rev_view_fn_, redo);
  };
  std::lock_guard lock(step.level.mutex);
  for (Wrapper* wrapper = step.level.wrappers; wrapper; wrapper = wrapper->next()) {
    const auto* meta = static_cast<torch::autograd::AutogradMeta*>(wrapper->autograd_meta());
    if (!meta || !meta->is_view_) {
      continue;
    }
    const auto& view = static_cast<const torch::autograd::DifferentiableViewMeta&>(*meta);
    if (view.has_bw_view()) {
      adapt(view.get_backward_view(), wrapper == self.unsafeGetTensorImpl());
    }
    if (view.has_fw_view() && !view.shared_view_info()) {
      adapt(view.get_forward_view(), wrapper == self.unsafeGetTensorImpl());
    }
  }
}

bool views_compressed_values(const Step& step) {
  const Tensor& source = step.arguments()[step.schema.viewed].toTensor();
  return source.is_view() && source._base().key_set().has(DispatchKey::SparseCsr);
}

}  // namespace

Back::Back(const Step& step) : step_(step) {
  const Schema& schema = step.schema;
  const Values arguments = step.arguments();
  for (const int i : schema.returned) {
    returned_.push_back(i < 0 ? IValue() : arguments[i]);
  }
  if (schema.is_view() && arguments[schema.viewed].isTensor()) {
    viewed_ = arguments[schema.viewed].toTensor();
  }
  if (!schema.aten ||
      std::ranges::any_of(schema.written, [&](int i) { return arguments[i].isList(); })) {
    // A custom operator may have no kernel that counts its writes, and `_foreach_add_` has none.
    step.for_each_written([&](const Tensor& target, int) {
      if (Wrapper* wrapper = step.ours(target)) {
        wrapper->bump_version();
      }
    });
  }
}

void Back::pass_down() const {
  edit_tensors(step_.arguments(), [&](Tensor& tensor) {
    if (const Wrapper* wrapper = step_.ours(tensor)) {
      tensor = wrapper->inner();
    }
  });
  Descend below(step_.frame);
  if (C10_UNLIKELY(viewed_.defined() && views_compressed_values(step_))) {
    // Inside a formula views are replayed, which torch cannot do for these.
    auto& autograd = c10::AutogradState::get_tls_state();
    const auto restore = c10::make_scope_exit([&, outer = autograd.get_view_replay_enabled()] {
      autograd.set_view_replay_enabled(outer);
    });
    autograd.set_view_replay_enabled(false);
    return step_.op.callBoxed(&step_.stack);
  }
  step_.op.callBoxed(&step_.stack);
}

Wrapper* Back::wrap(Tensor& result, bool batched) const {
  if (!batched && (result.is_nested() || views_outsider())) {
    return nullptr;
  }
  result = wrap_fresh(step_.frame.level, std::move(result), batched);
  auto* wrapper = static_cast<Wrapper*>(result.unsafeGetTensorImpl());
  if (viewed_.defined()) {
    wrapper->fresh = !views_outsider() && step_.ours(viewed_)->fresh;
  }
  return wrapper;
}

bool reshape_by_viewing(const Step& step) {
  if (!step.schema.reshapes_in_place) {
    return false;
  }
  const auto& [name, overload] = step.op.operator_name();
  const auto twin = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, name.size() - 1), name == "aten::transpose_" ? "int" : overload});
  const Tensor self = step.arguments()[0].toTensor();
  Wrapper* wrapper = step.ours(self);
  if (!wrapper || !twin || !Operator::of(*twin).schema.is_view()) {
    return false;
  }
  // Its copy may stand for this very tensor. See Note [Copies for views].
  for (const Frame* frame = &step.frame; frame; frame = frame->parent.get()) {
    frame->level->written_above(self);
  }
  keep_views_replayable(step, self, *twin);
  step.level.back(Step(*twin, step.stack, step.frame));
  const Wrapper& view = *step.ours(step.stack.back().toTensor());
  wrapper->rebind(view.value(), view.batched());
  wrapper->lineage = view.lineage;
  step.stack.back() = self;
  return true;
}

}  // namespace torchext
