// The interface for batching rules. A rule is a function of one `Call`.
//
// Shapes in comments are physical: B is the batch, and `B,N,C -> (B*N),C` is a reshape.
#pragma once

#include <functional>

#include "core/arguments.h"

namespace torchext {

struct Frame;
struct Operator;
enum class Randomness;

using Shape = c10::SmallVector<SymInt, 6>;

// A tensor argument. If it is batched, the batch is the first dimension of `value`.
struct Operand {
  Tensor value;
  bool batched = false;

  bool defined() const { return value.defined(); }
  // Of one example.
  int64_t rank() const { return value.dim() - batched; }
  SymIntArrayRef shape() const { return value.sym_sizes().slice(batched); }
};

// One call of an operator that has a batched argument, or draws for each example. The rule edits
// the arguments and calls `run`, or computes the results itself and calls `returns`. Results are
// batched in their first dimension. Arguments that the operator writes are always batched.
class C10_EXPORT Call {
 public:
  Call(const OperatorHandle& op, const Operator& facts, Stack& stack, Frame& frame);

  const OperatorHandle& op;
  const SymInt& batch_size;
  const Randomness randomness;

  size_t arity() const { return arity_; }
  bool in_place() const;
  // The position of the argument called `name`, or -1.
  int find(std::string_view name) const;
  const std::string& name_of_argument(size_t i) const { return op.schema().arguments()[i].name(); }

  // An argument that is not a tensor; assign to replace any argument.
  IValue& operator[](size_t i) { return stack_[base_ + i]; }
  bool is_tensor(size_t i) const;
  // Undefined if the argument is None.
  Operand operand(size_t i) const;
  std::vector<Operand> operands(size_t i) const;
  // With a batch dimension, by expanding if it has none. Undefined stays undefined.
  Tensor batched(const Operand& operand) const;
  Tensor batched(size_t i) const { return batched(operand(i)); }
  // A shape argument, and the same with the batch size in front.
  Shape shape(size_t i) const;
  Shape batch_of(SymIntArrayRef shape) const;

  // Runs the operator on the arguments as they now are.
  void run();
  // After `run` or `returns`.
  Tensor& result(size_t i = 0) { return stack_[base_ + i].toTensor(); }
  Values results() { return last(stack_, stack_.size() - base_); }

  template <class... Results>
  void returns(Results&&... results) {
    IValue values[] = {IValue(std::forward<Results>(results))..., IValue()};
    stack_.resize(base_);
    std::move(values, values + sizeof...(results), std::back_inserter(stack_));
  }
  void returns_all(Stack results);
  // Marks a result as the same for every example, and so as having no batch dimension.
  void share_result(size_t i) { shared_results_ |= uint64_t{1} << i; }
  bool is_shared(size_t i) const { return shared_results_ >> i & 1; }

  // The ways out, for a rule that has not edited the arguments yet.

  // Runs the operator on one example after another.
  void loop();
  // Runs `body`, which replaces logical arguments with logical results, with batching still on.
  void decompose(const std::function<void(const OperatorHandle&, Stack&)>& body);
  // Carries on if every example has the same `keys`, and else reruns the function on groups.
  void require_agreement(const Tensor& keys, const char* reason) const;
  // Reruns the mapped function on each example alone.
  [[noreturn]] void separate(const char* reason) const;
  // Declares that `copy` is being returned where a loop would return a view of `source`.
  void stands_in_for_view(const Tensor& copy, const Tensor& source) const;

 private:
  friend class Loop;

  const Operator& facts_;
  Stack& stack_;
  Frame& frame_;
  const size_t arity_, base_;
  uint64_t shared_results_ = 0;
};

using Rule = std::function<void(Call&)>;

// A static object of this type registers rules. A name without a namespace is aten's.
struct C10_EXPORT RegisterRules {
  struct Family {
    std::vector<const char*> names;
    Rule rule;
  };
  RegisterRules(std::initializer_list<Family> families);
};

// ... -> B,...
C10_EXPORT Tensor with_batch_dimension(const Tensor& value, const SymInt& batch_size);

// Whether a backward pass at some lower level may reach `value`.
C10_EXPORT bool may_need_gradient(const Tensor& value);

namespace rules {
// The rule of every operator that torch tags as pointwise.
C10_EXPORT void pointwise(Call& call);
}  // namespace rules

}  // namespace torchext
