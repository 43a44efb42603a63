// The back of a vmap level: what an operator's writes and draws mean for the batch, and how it is
// computed for every example.
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "transforms/ops/back.h"
#include "transforms/vmap/deferral.h"
#include "transforms/vmap/fresh.h"
#include "transforms/vmap/level.h"
#include "transforms/vmap/loop.h"
#include "transforms/vmap/unobserved.h"

namespace torchext {
namespace {

// How the results of a call depend on the example.
struct Dependence {
  Dependence(const Step& step, VmapLevel& level) {
    const auto any_wrapper = [&](auto&& test) {
      return any_tensor(step.arguments(), [&](const Tensor& tensor) {
        const Wrapper* wrapper = step.ours(tensor);
        return wrapper && test(*wrapper);
      });
    };
    drawing = step.schema.random && draws(step.op, step.arguments());
    if (drawing) {
      prepare_to_draw(step, level.randomness, level.seeds.get());
      drawn = level.randomness == Randomness::kDifferent;
      level.has_drawn |= drawn;
    }
    per_example = drawn || any_wrapper(std::mem_fn(&Wrapper::batched));
    drawn = drawn || (level.tracks_draws() && any_wrapper(std::mem_fn(&Wrapper::drawn)));
  }

  bool per_example;
  // The call itself draws random numbers.
  bool drawing;
  // On numbers drawn for each example, by this call or an earlier one.
  bool drawn = false;
};

class BatchedCall final : public Call {
 public:
  BatchedCall(const Step& step, VmapLevel& level, bool drawn)
      : Call(step.op, step.schema, step.stack, level, level.batch_size, level.randomness),
        step_(step),
        level_(level),
        drawn_(drawn) {}

  void loop() override { Loop(step_, *this).run(); }
  void decompose(const Decomposition& body) override;

  void require_agreement(const Tensor& keys, const char* reason) const override {
    level_.splitter.require_agreement(keys, drawn_, reason);
  }

  void stands_in_for_view(const Tensor& copy, const Tensor& source) const override {
    level_.view_copies.add(copy, source, Tensor());
  }

  void decides_check(const Tensor& verdict, bool passing) const override {
    // Under a tracer the verdict has no value, and the caller's own read will say so.
    const bool has_value = !c10::impl::dispatch_mode_enabled() && !verdict.is_meta();
    if (has_value && batch_size > 1 && verdict.item<bool>() != passing) {
      level_.splitter.note_error();
    }
  }

 private:
  void split_into_examples(const std::string& reason) const override {
    level_.splitter.split(Tensor(), reason);
  }

  const Step& step_;
  VmapLevel& level_;
  const bool drawn_;
};

void BatchedCall::decompose(const Decomposition& body) {
  // New wrappers have no history at this level, which has already recorded the whole operator.
  const LevelPtr& level = step_.frame.level;
  edit_tensors(step_.arguments(), [&](Tensor& tensor) {
    if (const Wrapper* wrapper = step_.ours(tensor)) {
      const bool fresh = wrapper->fresh, drawn = wrapper->drawn;
      tensor = wrap(level, wrapper->value(), wrapper->batched());
      Wrapper::of(tensor)->fresh = fresh && is_batched(tensor);
      Wrapper::of(tensor)->drawn = drawn;
    } else if (tensor.requires_grad()) {
      tensor = wrap(level, tensor, /*batched=*/false);
    }
  });
  {
    FrameScope scope(share(&step_.frame));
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

void prepare_write(const Step& step, VmapLevel& level, Dependence dependence, const Tensor& target,
                   int position) {
  level.check_view_copies(target);
  Wrapper* wrapper = step.ours(target);
  const bool fresh = wrapper && wrapper->fresh;
  if (dependence.per_example && !(wrapper && wrapper->batched())) {
    TORCH_CHECK(fresh, "vmap: ", name_of(step.op), " would write per-example values into `",
                step.op.schema().arguments()[position].name(),
                "`, a tensor from outside the mapped function that all examples share. Create "
                "it inside the function, pass it as a mapped argument (for BatchNorm "
                "statistics: stack the buffers), or use the out-of-place operator.");
    if (!gain_batch_dimension(*wrapper, step.frame, level.batch_size)) {
      level.splitter.split(Tensor(), "a tensor whose memory is shared gets per-example values");
    }
  }
  if (dependence.drawn && wrapper) {
    Wrapper* base = step.ours(base_of(target));
    wrapper->drawn = (base ? base : wrapper)->drawn = true;
  }
  if (!fresh && level.outside_write.empty() && !target.is_meta()) {
    level.outside_write = name_of(step.op);
  }
}

// One call serves all examples. A view of a fresh tensor remembers how it was made.
void compute_once(const Step& step, Back& back) {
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
    if (Wrapper* wrapper = back.wrap(result); wrapper && parent) {
      wrapper->lineage = Lineage::view(parent, step.op, arguments, index++);
    }
  });
}

// By a rule, or else a decomposition, or else the loop.
void apply_rule(const Step& step, const VmapLevel& level, bool drawing, Call& call) {
  const auto& [schema, rules] = std::tie(step.schema, step.rules);
  Descend below(step.frame);
  if (level.is_empty() && schema.aten && !schema.is_view() && !schema.reshapes_in_place) {
    return Loop(step, call).run_on_nothing();
  }
  if (any_tensor(step.arguments(), std::not_fn(VmapLevel::rules_accept))) {
    return call.loop();
  }
  // Autocast has had its say on the logical operator. It must not recast the physical ones.
  if (schema.aten && (rules.rule || rules.decomposition)) {
    below.exclude(kTorchAutocast);
  }
  if (try_to_defer(step, call)) {
    return;
  }
  if (drawing && level.randomness == Randomness::kSame && schema.aten) {
    draw_same(step, call);
  } else if (rules.rule) {
    if (rules.pure && is_unobserved(step.arguments(), step.frame)) {
      below.exclude(kTorchAutograd);
    }
    rules.rule(call);
  } else if (rules.decomposition) {
    call.decompose(rules.decomposition);
  } else {
    call.loop();
  }
}

void compute_for_each(const Step& step, VmapLevel& level, Dependence dependence, Back& back) {
  BatchedCall call(step, level, dependence.drawn);
  const auto compute = [&] { apply_rule(step, level, dependence.drawing, call); };
  // A view fails on shapes alone, and so for every example alike.
  step.schema.is_view() ? compute() : level.noting_errors(compute);
  back.edit_results([&](size_t i, Tensor& result) {
    if (Wrapper* wrapper = back.wrap(result, !call.is_shared(i))) {
      wrapper->drawn = dependence.drawn && !call.is_shared(i);
    }
  });
}

}  // namespace

void VmapLevel::back(const Step& step) {
  if (reshape_by_viewing(step)) {
    return;
  }
  if (step.schema.reshapes_in_place) {
    prepare_resize(step);
  }
  const Dependence dependence(step, *this);
  step.for_each_written([&](const Tensor& target, int position) {
    prepare_write(step, *this, dependence, target, position);
  });
  Back back(step);
  dependence.per_example ? compute_for_each(step, *this, dependence, back)
                         : compute_once(step, back);
}

}  // namespace torchext
