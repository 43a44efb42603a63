#include "transforms/back.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include "core/operators.h"
#include "transforms/fresh.h"
#include "transforms/functional.h"
#include "transforms/loop.h"
#include "transforms/random.h"
#include "transforms/split.h"
#include "transforms/unobserved.h"
#include "transforms/view_copies.h"

namespace torchext {
namespace {

// One operator's way through the back of one level.
class Back {
 public:
  Back(const OperatorHandle& op, const Operator& facts, Stack& stack, Frame& frame)
      : op_(op), facts_(facts), stack_(stack), frame_(frame), level_(*frame.level) {}

  void run() {
    bool per_example = false;
    if (level_.is_vmap()) {
      per_example = any_tensor(arguments(), [&](const Tensor& t) { return batched_here(t); });
      if (facts_.random && (drawing_ = draws(op_, arguments()))) {
        prepare_to_draw(op_, arguments(), level_);
        drawn_ = level_.randomness == Randomness::kDifferent;
        per_example |= drawn_;
        level_.has_drawn |= drawn_;
      }
      drawn_ = drawn_ || (level_.has_drawn && any_tensor(arguments(), [&](const Tensor& t) {
                            return ours(t) && ours(t)->drawn;
                          }));
    }
    if (facts_.reshapes_in_place && reshape_in_place()) {
      return;
    }
    if (facts_.training < 0 || arguments()[facts_.training].toBool()) {
      for (const int i : facts_.written) {
        for_each_tensor(arguments()[i], [&](const Tensor& t) { prepare_write(t, i, per_example); });
      }
    }
    for (const int i : facts_.returned) {
      returned_.push_back(i < 0 ? IValue() : arguments()[i]);
    }
    if (facts_.is_view() && arguments()[facts_.viewed].isTensor()) {
      viewed_ = arguments()[facts_.viewed].toTensor();
    }
    per_example ? batch() : pass_down();
  }

 private:
  Values arguments() { return last(stack_, facts_.arity); }
  Values results() { return last(stack_, facts_.result_count); }
  Wrapper* ours(const Tensor& tensor) const { return Wrapper::of(tensor, level_); }
  bool batched_here(const Tensor& tensor) const { return ours(tensor) && is_batched(tensor); }

  void prepare_write(const Tensor& target, int position, bool per_example) {
    Wrapper* wrapper = ours(target);
    writes_outside_ |= !wrapper;
    if (wrapper && !facts_.aten) {
      // A custom operator may have no kernel that counts its writes.
      wrapper->bump_version();
    }
    if (!level_.is_vmap()) {
      return;
    }
    check_view_copies(level_, target);
    const bool fresh = wrapper && wrapper->fresh;
    if (per_example && !batched_here(target)) {
      TORCH_CHECK(fresh, "vmap: ", name_of(op_), " would write per-example values into `",
                  op_.schema().arguments()[position].name(),
                  "`, a tensor from outside the mapped function that all examples share. Create "
                  "it inside the function, pass it as a mapped argument (for BatchNorm "
                  "statistics: stack the buffers), or use the out-of-place operator.");
      gain_batch_dimension(*wrapper, frame_);
    }
    if (drawn_ && wrapper) {
      Wrapper* base = ours(base_of(target));
      wrapper->drawn = (base ? base : wrapper)->drawn = true;
    }
    if (!fresh && level_.outside_write.empty() && !target.is_meta()) {
      level_.outside_write = name_of(op_);
    }
  }

  // `t_()` and the like must not reshape the value, which the caller may hold. They point the
  // wrapper at a view of it.
  bool reshape_in_place() {
    const auto& [name, overload] = op_.operator_name();
    const Tensor self = arguments()[0].toTensor();
    const auto twin = c10::Dispatcher::singleton().findSchema(
        {name.substr(0, name.size() - 1), name == "aten::transpose_" ? "int" : overload});
    if (!ours(self)) {
      return false;
    }
    if (level_.kind == Transform::kFunctionalize) {
      TORCH_CHECK(facts_.arity < 2 || !arguments()[1].isStorage(),
                  "functionalize: cannot follow writes to a storage, as copy.deepcopy and "
                  "share_memory_ make. Use clone().");
      if (!ours(self)->fresh && name != "aten::set_") {
        level_.reshapes.push_back({ours(self), op_, {arguments().begin() + 1, arguments().end()}});
      }
      return false;
    }
    if (!twin || !Operator::of(*twin).is_view()) {
      // Views of a tensor that is resized, and whatever `set_` joins, cannot be replayed.
      Wrapper& wrapper = *ours(self);
      if (name == "aten::set_" ||
          (wrapper.lineage && (wrapper.lineage.use_count() > 1 || wrapper.lineage->parent))) {
        for_each_tensor(arguments(),
                        [&](const Tensor& t) { ours(t) ? lend_memory(*ours(t)) : void(); });
      }
      return false;
    }
    back(*twin, Operator::of(*twin), stack_, frame_);
    const Wrapper& view = *ours(stack_.back().toTensor());
    ours(self)->rebind(view.value(), view.batched());
    ours(self)->lineage = view.lineage;
    stack_.back() = self;
    return true;
  }

  void pass_down() {
    c10::intrusive_ptr<Lineage> parent;
    Stack recipe;
    if (Wrapper* source = ours(viewed_); source && facts_.viewed == 0) {
      if ((parent = lineage_of(*source))) {
        recipe.assign(arguments().begin() + 1, arguments().end());
      }
    }
    // The pass cannot write to a tensor that it does not hold, so such a write stays a write.
    const bool functional = level_.kind == Transform::kFunctionalize && !writes_outside_;
    bool any_ours = false;
    edit_tensors(arguments(), [&](Tensor& tensor) {
      if (const Wrapper* wrapper = ours(tensor)) {
        any_ours = true;
        tensor = functional ? Tensor(wrapper->value()) : wrapper->inner();
      }
    });
    {
      Descend below(frame_);
      functional&& any_ours ? run_functional(op_, stack_, level_) : op_.callBoxed(&stack_);
    }
    size_t index = 0;
    wrap_results([&](size_t, Tensor& result) {
      if (result.is_nested()) {
        return;  // Nested tensors cannot be wrapped.
      }
      if (viewed_.defined() && !ours(viewed_)) {
        // A view of an outside tensor is one too, but `detach()` may start a graph of this level.
        if (facts_.detaches && level_.differentiates()) {
          result = wrap_outsider(frame_.level, result);
          ours(result)->fresh = true;
        }
        return;
      }
      result = wrap_result(std::move(result), /*batched=*/false);
      if (parent) {
        ours(result)->lineage = view_lineage(parent, op_, recipe, index++);
      }
    });
  }

  void batch() {
    Call call(op_, facts_, stack_, frame_);
    {
      Descend below(frame_);
      const auto restore =
          c10::make_scope_exit([&, outer = std::exchange(level_.reading_draws, drawn_)] {
            level_.reading_draws = outer;
          });
      try {
        apply_rule(call, below);
      } catch (const std::exception& error) {
        if (!facts_.is_view()) {
          note_failure(level_, error);
        }
        throw;
      }
    }
    wrap_results([&](size_t i, Tensor& result) {
      result = wrap_result(std::move(result), !call.is_shared(i));
    });
  }

  void apply_rule(Call& call, Descend& below) {
    const bool keeps_memory = facts_.is_view() || facts_.reshapes_in_place;
    if (level_.batch_size == 0 && !keeps_memory && facts_.aten) {
      return Loop(call).run_on_nothing();
    }
    const auto is_sparse = [](const Tensor& t) { return t.layout() != at::kStrided; };
    if (any_tensor(arguments(), is_sparse)) {
      return call.loop();
    }
    // Autocast has had its say on the logical operator. It must not recast the physical ones.
    if (facts_.aten && (facts_.rule || facts_.decomposition)) {
      below.exclude(kTorchAutocast);
    }
    if (facts_.deferring_rule && may_defer(call) && facts_.deferring_rule(call)) {
      return;
    }
    if (drawing_ && level_.randomness == Randomness::kSame && facts_.aten) {
      draw_same(call, facts_);
    } else if (facts_.rule) {
      if (facts_.pure_rule && is_unobserved(arguments(), frame_)) {
        below.exclude(kTorchAutograd);
      }
      facts_.rule(call);
    } else if (facts_.decomposition) {
      call.decompose(facts_.decomposition);
    } else {
      call.loop();
    }
  }

  // A deferred value has no history, so nothing below may be looking.
  bool may_defer(Call& call) const {
    if (level_.deferral == Deferral::kNone || frame_.parent || c10::GradMode::is_enabled() ||
        c10::impl::dispatch_mode_enabled()) {
      return false;
    }
    if (level_.deferral == Deferral::kAll) {
      return true;
    }
    static const OperatorHandle mm = find_operator("mm"),
                                embedding = find_operator("embedding_dense_backward");
    const Operand a = call.operand(0), b = call.operand(1);
    if (op_ == embedding) {
      // If the table is tied to an output layer, its few rows then go into that gradient.
      return a.rank() > 0 && call[2].toSymInt() * a.shape().back() * call.batch_size >= 1 << 22;
    }
    // Only where the product dwarfs both its factors and the cost of a call to Python.
    if (op_ != mm || a.rank() != 2 || b.rank() != 2) {
      return false;
    }
    const SymInt n = a.shape()[0], k = a.shape()[1], m = b.shape()[1];
    return n * m * call.batch_size >= 1 << 17 && n * m >= 4 * k * (n + m);
  }

  Tensor wrap_result(Tensor value, bool batched) const {
    Tensor wrapped = wrap_fresh(frame_.level, std::move(value), batched);
    ours(wrapped)->drawn = drawn_ && batched;
    if (viewed_.defined()) {
      ours(wrapped)->fresh = ours(viewed_) && ours(viewed_)->fresh;
    }
    return wrapped;
  }

  template <class Wrap>
  void wrap_results(Wrap&& wrap_one) {
    const Values values = results();
    for (size_t i = 0; i < values.size(); ++i) {
      if (facts_.returned[i] >= 0) {
        values[i] = std::move(returned_[i]);
      } else {
        edit_tensors(values[i], [&](Tensor& result) { wrap_one(i, result); });
      }
    }
  }

  const OperatorHandle& op_;
  const Operator& facts_;
  Stack& stack_;
  Frame& frame_;
  Level& level_;
  c10::SmallVector<IValue, 3> returned_;
  Tensor viewed_;
  bool drawing_ = false;
  bool drawn_ = false;
  bool writes_outside_ = false;
};

}  // namespace

void back(const OperatorHandle& op, const Operator& facts, Stack& stack, Frame& frame) {
  Back(op, facts, stack, frame).run();
}

}  // namespace torchext
