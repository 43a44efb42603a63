// The back of a vmap level: what an operator's writes and draws mean for the batch, and how it is
// computed for every example.
#include <c10/util/ScopeExit.h>

#include "transforms/ops/back.h"
#include "transforms/vmap/deferral.h"
#include "transforms/vmap/fresh.h"
#include "transforms/vmap/level.h"
#include "transforms/vmap/loop.h"
#include "transforms/vmap/pieces.h"
#include "transforms/vmap/unobserved.h"

namespace torchext {
namespace {

// The front has narrowed the arguments to this subset, unless the call is a view.
SubsetPtr find_subset(const Step& step, VmapLevel& level) {
  if (step.schema.is_view() && step.arguments()[step.schema.viewed].isTensor()) {
    return subset_of(step.arguments()[step.schema.viewed].toTensor(), level);
  }
  SubsetPtr subset = level.subset_for(step.arguments());
  const auto is_astray = [&](const Tensor& tensor) {
    return step.ours(tensor) && is_batched(tensor) && step.ours(tensor)->subset != subset;
  };
  if (any_tensor(step.arguments(), is_astray)) {
    level.splitter.split(c10::str(name_of(step.op), " cannot run on only some of the examples"),
                         kDoOutsideBranch);
  }
  return subset;
}

Randomness prepare_to_draw(const Step& step, VmapLevel& level, const SubsetPtr& subset) {
  if (level.randomness == Randomness::kError) {
    level.refuse(refusal_to_draw(name_of(step.op)));
  }
  const at::Generator generator = generator_of(step.arguments());
  level.seeds->remember(generator);
  if (!level.shares_draws(generator)) {
    return Randomness::kDifferent;
  }
  TORCH_CHECK(level.randomness != Randomness::kSame || level.seeds->complete(),
              "vmap: randomness=\"same\" needs the generator's state, which cannot be read here.");
  level.will_use_shared(generator, subset != nullptr);
  return Randomness::kSame;
}

// How the results of a call depend on the example.
struct Dependence {
  Dependence(const Step& step, VmapLevel& level) {
    const auto any_wrapper = [&](auto&& test) {
      return any_tensor(step.arguments(), [&](const Tensor& tensor) {
        const Wrapper* wrapper = step.ours(tensor);
        return wrapper && test(*wrapper);
      });
    };
    subset = level.narrowed ? find_subset(step, level) : nullptr;
    drawing = step.schema.random && draws(step.op, step.arguments());
    randomness = drawing ? prepare_to_draw(step, level, subset) : level.randomness;
    drawn = draws_for_each();
    level.has_drawn |= drawn;
    per_example = drawn || any_wrapper(std::mem_fn(&Wrapper::batched));
    drawn = drawn || (level.has_drawn && any_wrapper(std::mem_fn(&Wrapper::drawn)));
  }

  bool draws_for_each() const { return drawing && randomness == Randomness::kDifferent; }

  // The examples that it is for.
  SubsetPtr subset;
  bool per_example;
  // The call itself draws random numbers, in this way.
  bool drawing;
  Randomness randomness;
  // On numbers drawn for each example, by this call or an earlier one.
  bool drawn;
};

class BatchedCall final : public Call {
 public:
  BatchedCall(const Step& step, VmapLevel& level, const Dependence& dependence)
      : Call(step.op, step.schema, step.stack, level, level.size_of(dependence.subset),
             dependence.randomness),
        step_(step),
        level_(level),
        dependence_(dependence) {}

  void loop() override { Loop(step_, *this).run(); }
  void decompose(const Decomposition& body) override;

  bool require_agreement(const Tensor& keys, const char* reason) const override {
    if (dependence_.drawn) {
      level_.read_draws();
    }
    return level_.require_agreement(
        {keys, dependence_.subset}, reason,
        op.hasTag(at::Tag::dynamic_output_shape)
            ? "Keep the shape fixed, for instance with torch.where or masked_fill"
            : kComputeWithOperators);
  }

  void stands_in_for_view(const Tensor& copy, const Tensor& source) const override {
    level_.view_copies.add(copy, source, {});
  }

  void decides_check(const Tensor& verdict, bool passing) const override {
    // Under a tracer the verdict has no value, and the caller's own read will say so.
    if (has_values(verdict) && verdict.item<bool>() != passing) {
      level_.note_error();
    }
  }

 private:
  void split_into_examples(const std::string& reason) const override {
    level_.splitter.split(reason, "Use another operator");
  }

  const Step& step_;
  VmapLevel& level_;
  const Dependence& dependence_;
};

void BatchedCall::decompose(const Decomposition& body) {
  // New wrappers have no history at this level, which has already recorded the whole operator.
  const LevelPtr& level = step_.frame.level;
  edit_tensors(step_.arguments(), [&](Tensor& tensor) {
    if (const Wrapper* wrapper = step_.ours(tensor)) {
      Tensor twin = wrap(level, wrapper->value(), wrapper->batched());
      Wrapper::of(twin)->fresh = wrapper->fresh && wrapper->batched();
      Wrapper::of(twin)->drawn = wrapper->drawn;
      Wrapper::of(twin)->subset = wrapper->subset;
      tensor = std::move(twin);
    } else if (tensor.requires_grad()) {
      tensor = wrap(level, tensor, /*batched=*/false);
    }
  });
  {
    FrameScope scope(share(&step_.frame));
    std::optional<VmapLevel::Reopened> reopened;
    if (level_.narrowed) {
      reopened.emplace(level_, dependence_.subset);
    }
    ++level_.decomposing;
    const auto finish = c10::make_scope_exit([&] { --level_.decomposing; });
    body(op, step_.stack);
  }
  for (size_t i = 0; i < results().size(); ++i) {
    IValue& result = results()[i];
    if (result.isTensor() && !operand_of(result.toTensor(), *level).batched) {
      share_result(i);
    }
    edit_tensors(result, [&](Tensor& tensor) {
      const Operand operand = operand_of(tensor, *level);
      tensor = operand.batched || is_shared(i) ? operand.value : batched(operand).clone();
    });
  }
  level_.narrow_to_first();
}

// The views of a tensor that is resized, and whatever `set_` joins, cannot be replayed.
void prepare_resize(const Step& step) {
  const Wrapper* self = step.ours(step.arguments()[0].toTensor());
  const bool has_aliases =
      self && self->lineage && (self->lineage.use_count() > 1 || self->lineage->parent);
  if (has_aliases || (self && step.op.operator_name().name == "aten::set_")) {
    for_each_tensor(step.arguments(), [&](const Tensor& tensor) {
      if (Wrapper* wrapper = step.ours(tensor)) {
        pin_lineage(*wrapper);
      }
    });
  }
}

void save_for_undo(const Step& step, VmapLevel& level, const Tensor& target) {
  if (step.schema.reshapes_in_place) {
    return level.undo_log.give_up(step.op);
  }
  // An argument is saved whole, and so only once, however many of its views are written.
  const Tensor base = base_of(target);
  const Operand whole = operand_of(step.ours(base) ? base : target, level);
  const bool differentiated = any_tensor(step.arguments(), [&](const Tensor& tensor) {
    IValue below(operand_of(tensor, level).value);
    return is_differentiated({&below, 1});
  });
  level.undo_log.save(step.op, whole.value, differentiated, !whole.batched, step.frame);
}

void prepare_write(const Step& step, VmapLevel& level, const Dependence& dependence,
                   const Tensor& target, int position) {
  level.check_view_copies(target);
  Wrapper* wrapper = step.ours(target);
  const bool fresh = wrapper && wrapper->fresh;
  if (fresh && dependence.subset && level.splitter.can_split() && !level.follows_first() &&
      is_borrowed(target)) {
    level.splitter.split("a branch writes to memory that is not torch's", kWriteToClone);
  }
  if (dependence.per_example && !(wrapper && wrapper->batched())) {
    TORCHEXT_REFUSE_UNLESS(
        level, fresh, "vmap: ", name_of(step.op), " would write per-example values into `",
        step.op.schema().arguments()[position].name(),
        "`, a tensor from outside the mapped function that all examples share. Create "
        "it inside the function, pass it as a mapped argument (for BatchNorm "
        "statistics: stack the buffers), or use the out-of-place operator.");
    // The levels below will see a write to new memory, of which they know no copies.
    for (const Frame* below = step.frame.parent.get(); below; below = below->parent.get()) {
      below->level->written_above(target);
    }
    if (!gain_batch_dimension(*wrapper, step.frame, level.size_of(dependence.subset))) {
      level.splitter.split("a tensor whose memory is shared gets per-example values",
                           kWriteToClone);
    }
  }
  if (dependence.drawn && wrapper) {
    Wrapper* base = step.ours(base_of(target));
    wrapper->drawn = (base ? base : wrapper)->drawn = true;
  }
  if (!fresh && !target.is_meta() && level.splitter.can_split()) {
    save_for_undo(step, level, target);
  }
}

// One call serves all examples. A view of a fresh tensor remembers how it was made.
void compute_once(const Step& step, const SubsetPtr& subset, Back& back) {
  LineagePtr parent;
  Stack arguments;
  if (Wrapper* source = step.ours(back.viewed()); source && step.schema.viewed == 0) {
    if ((parent = step.level.lineage_of(*source))) {
      arguments.assign(step.arguments().begin() + 1, step.arguments().end());
    }
  }
  back.pass_down();
  size_t index = 0;
  back.edit_results([&](size_t, Tensor& result) {
    if (Wrapper* wrapper = back.wrap(result)) {
      wrapper->subset = subset;
      wrapper->lineage = parent ? Lineage::view(parent, step.op, arguments, index++) : LineagePtr();
    } else if (result.is_nested() && result.requires_grad()) {
      // With no wrapper, it could not keep this level's history apart from the caller's.
      VmapLevel::of(step.level)
          ->splitter.split("a nested tensor requires grad", "Compute on its values(), or pad it");
    }
  });
}

// Their rules let an empty batch pass.
bool is_check(const OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name == "aten::_is_all_true" || name == "aten::_is_any_true" ||
         name == "aten::_assert_async";
}

// By a rule, or else a decomposition, or else the loop.
void apply_rule(const Step& step, VmapLevel& level, bool drawing, Call& call) {
  const auto& [schema, rules] = std::tie(step.schema, step.rules);
  Descend below(step.frame);
  if (level.is_empty() && schema.aten && !schema.is_view() && !schema.reshapes_in_place &&
      !is_check(step.op)) {
    const Tensor source = call.arity() == 1 && call.is_tensor(0) ? call[0].toTensor() : Tensor();
    Loop(step, call).run_on_nothing();
    if (call.results().size() == 1 && call.results()[0].isScalar()) {
      level.make_placeholder(call.results()[0], source);
    }
    return;
  }
  if (any_tensor(step.arguments(), std::not_fn(VmapLevel::rules_accept))) {
    return rules.sparse_rule && rules.sparse_rule(call) ? void() : call.loop();
  }
  // Autocast has had its say on the logical operator. It must not recast the physical ones.
  if (schema.aten && (rules.rule ? !rules.from_python : bool(rules.decomposition))) {
    below.exclude(kTorchAutocast);
  }
  if (try_to_defer(step, call)) {
    return;
  }
  if (drawing && call.randomness == Randomness::kSame && schema.aten) {
    draw_same(step, call);
  } else if (rules.rule) {
    if (rules.pure && is_unobserved(step.arguments(), step.frame)) {
      below.exclude(kTorchAutograd);
    }
    if (!(rules.limit && run_in_pieces(step, call))) {
      rules.rule(call);
    }
  } else if (rules.decomposition) {
    call.decompose(rules.decomposition);
  } else {
    call.loop();
  }
}

void compute_for_each(const Step& step, VmapLevel& level, const Dependence& dependence,
                      Back& back) {
  BatchedCall call(step, level, dependence);
  std::vector<Tensor> taped;
  const bool tapes = level.tape && dependence.draws_for_each();
  if (tapes) {
    step.for_each_written([&](const Tensor& t, int) { taped.push_back(step.ours(t)->value()); });
  }
  const auto compute = [&] { apply_rule(step, level, dependence.drawing, call); };
  // A view fails on shapes alone, and so for every example alike.
  step.schema.is_view() ? compute() : level.noting_errors(compute);
  back.edit_results([&](size_t i, Tensor& result) {
    if (Wrapper* wrapper = back.wrap(result, !call.is_shared(i))) {
      wrapper->drawn = dependence.drawn && !call.is_shared(i);
      wrapper->subset = dependence.subset;
      if (tapes && wrapper->batched()) {
        taped.push_back(wrapper->value());
      }
    }
  });
  if (tapes) {
    Descend below(step.frame);
    level.tape->pass(step.op, taped, dependence.subset);
  }
}

}  // namespace

void VmapLevel::back(const Step& step) {
  if (reshape_by_viewing(step)) {
    return;
  }
  if (step.schema.reshapes_in_place) {
    prepare_resize(step);
  }
  if (view_copies.has_borrowed() && !step.schema.is_view()) {
    for_each_tensor(step.arguments(), [&](const Tensor& tensor) { will_read(tensor); });
  }
  const Dependence dependence(step, *this);
  step.for_each_written([&](const Tensor& target, int position) {
    prepare_write(step, *this, dependence, target, position);
  });
  Back back(step);
  dependence.per_example ? compute_for_each(step, *this, dependence, back)
                         : compute_once(step, dependence.subset, back);
  count_operator(dependence.subset);
  effect_count += dependence.drawing || !step.schema.written.empty();
}

}  // namespace torchext
