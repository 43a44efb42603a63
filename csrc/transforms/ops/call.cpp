#include "transforms/call.h"

#include "transforms/ops/schema.h"
#include "transforms/value/wrapper.h"

namespace torchext {
namespace {

Operand to_operand(const IValue& value, const Level& level) {
  return value.isTensor() ? operand_of(value.toTensor(), level) : Operand();
}

}  // namespace

bool may_need_gradient(const Tensor& value) {
  return c10::GradMode::is_enabled() &&
         any_layer(value, [](const Tensor& layer) { return layer.requires_grad(); });
}

Call::Call(const OperatorHandle& op, const Schema& schema, Stack& stack, const Level& level,
           const SymInt& batch_size, Randomness randomness)
    : op(op),
      batch_size(batch_size),
      randomness(randomness),
      schema_(schema),
      level_(level),
      stack_(stack),
      arity_(schema.arity),
      base_(stack_.size() - arity_) {}

bool Call::in_place() const {
  return !schema_.targets.empty() && schema_.targets[0] == 0;
}

int Call::find(std::string_view name) const {
  return op.schema().argumentIndexWithName(name).value_or(-1);
}

bool Call::is_tensor(size_t i) const {
  return stack_[base_ + i].isTensor() && stack_[base_ + i].toTensor().defined();
}

Operand Call::operand(size_t i) const {
  return to_operand(stack_[base_ + i], level_);
}

std::vector<Operand> Call::operands(size_t i) const {
  std::vector<Operand> found;
  for (const IValue& item : stack_[base_ + i].toListRef()) {
    found.push_back(to_operand(item, level_));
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
    if (const Wrapper* wrapper = Wrapper::of(tensor, level_)) {
      tensor = Tensor(wrapper->value());
    }
  });
  op.callBoxed(&stack_);
}

void Call::returns_all(Stack results) {
  stack_.resize(base_);
  std::move(results.begin(), results.end(), std::back_inserter(stack_));
}

void Call::separate(const char* reason) const {
  split_into_examples(c10::str(name_of(op), " ", reason));
  throw std::logic_error("a split did not abandon the run");
}

}  // namespace torchext
