#include "transforms/call.h"

#include "transforms/loop.h"
#include "transforms/operator.h"
#include "transforms/split.h"
#include "transforms/view_copies.h"
#include "transforms/wrapper.h"

namespace torchext {
namespace {

Operand to_operand(const IValue& value, const Level& level) {
  return value.isTensor() ? operand_of(value.toTensor(), level) : Operand();
}

}  // namespace

Tensor with_batch_dimension(const Tensor& value, const SymInt& batch_size) {
  Shape shape{batch_size};
  shape.append(value.sym_sizes().begin(), value.sym_sizes().end());
  return value.expand_symint(shape);
}

bool may_need_gradient(const Tensor& value) {
  return c10::GradMode::is_enabled() &&
         any_layer(value, [](const Tensor& layer) { return layer.requires_grad(); });
}

Call::Call(const OperatorHandle& op, const Operator& facts, Stack& stack, Frame& frame)
    : op(op),
      batch_size(frame.level->batch_size),
      randomness(frame.level->randomness),
      facts_(facts),
      stack_(stack),
      frame_(frame),
      arity_(facts.arity),
      base_(stack.size() - arity_) {}

bool Call::in_place() const {
  return !facts_.targets.empty() && facts_.targets[0] == 0;
}

int Call::find(std::string_view name) const {
  return op.schema().argumentIndexWithName(name).value_or(-1);
}

bool Call::is_tensor(size_t i) const {
  return stack_[base_ + i].isTensor() && stack_[base_ + i].toTensor().defined();
}

Operand Call::operand(size_t i) const {
  return to_operand(stack_[base_ + i], *frame_.level);
}

std::vector<Operand> Call::operands(size_t i) const {
  std::vector<Operand> found;
  for (const IValue& item : stack_[base_ + i].toListRef()) {
    found.push_back(to_operand(item, *frame_.level));
  }
  return found;
}

Tensor Call::batched(const Operand& operand) const {
  return operand.batched || !operand.defined() ? operand.value
                                               : with_batch_dimension(operand.value, batch_size);
}

Shape Call::shape(size_t i) const {
  Shape sizes;
  for (const IValue& size : stack_[base_ + i].toListRef()) {
    sizes.push_back(size.toSymInt());
  }
  return sizes;
}

Shape Call::batch_of(SymIntArrayRef shape) const {
  Shape sizes{batch_size};
  sizes.append(shape.begin(), shape.end());
  return sizes;
}

void Call::run() {
  edit_tensors(last(stack_, arity_), [&](Tensor& tensor) {
    if (const Wrapper* wrapper = Wrapper::of(tensor, *frame_.level)) {
      tensor = Tensor(wrapper->value());
    }
  });
  op.callBoxed(&stack_);
}

void Call::returns_all(Stack results) {
  stack_.resize(base_);
  std::move(results.begin(), results.end(), std::back_inserter(stack_));
}

void Call::loop() {
  Loop(*this).run();
}

void Call::decompose(const Decomposition& body) {
  // New wrappers have no history at this level, which has already recorded the whole operator.
  const LevelPtr& level = frame_.level;
  edit_tensors(last(stack_, arity_), [&](Tensor& tensor) {
    if (const Wrapper* wrapper = Wrapper::of(tensor, *level)) {
      const bool fresh = wrapper->fresh, drawn = wrapper->drawn;
      tensor = wrap(level, wrapper->value(), wrapper->batched());
      Wrapper::of(tensor)->fresh = fresh && is_batched(tensor);
      Wrapper::of(tensor)->drawn = drawn;
    } else if (tensor.requires_grad()) {
      tensor = wrap(level, tensor, /*batched=*/false);
    }
  });
  {
    FrameScope scope(FramePtr::reclaim_copy(&frame_));
    thread_state().hooks_adapted = true;
    body(op, stack_);
  }
  for (size_t i = 0; i < results().size(); ++i) {
    IValue& result = results()[i];
    if (result.isTensor() && !to_operand(result, *level).batched) {
      share_result(i);
    }
    edit_tensors(result, [&](Tensor& tensor) {
      const Operand operand = to_operand(tensor, *level);
      tensor = operand.batched || is_shared(i) ? operand.value : batched(operand).clone();
    });
  }
}

void Call::require_agreement(const Tensor& keys, const char* reason) const {
  torchext::require_agreement(*frame_.level, keys, reason);
}

void Call::separate(const char* reason) const {
  split_batch(*frame_.level, Tensor(), c10::str(name_of(op), " ", reason));
}

void Call::stands_in_for_view(const Tensor& copy, const Tensor& source) const {
  note_view_copy(*frame_.level, copy, source, Tensor());
}

}  // namespace torchext
