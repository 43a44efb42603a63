// The interface for batching rules. A rule is a function of one `Call`.
//
// Shapes in comments are physical: B is the batch, and `B,N,C -> (B*N),C` is a reshape.
#pragma once

#include <functional>

#include "core/arguments.h"
#include "transforms/value/operand.h"
#include "transforms/value/shortcuts.h"

namespace torchext {

class Level;
struct Schema;

enum class Randomness { kError, kSame, kDifferent };

// One call of an operator that has a batched argument, or draws for each example. The rule edits
// the arguments and calls `run`, or computes the results itself and calls `returns`. Results are
// batched in their first dimension. Arguments that the operator writes are always batched.
class C10_EXPORT Call {
 public:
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
  virtual void loop() = 0;
  // Runs `body`, which replaces logical arguments with logical results, with batching still on.
  virtual void decompose(const std::function<void(const OperatorHandle&, Stack&)>& body) = 0;
  // Splits the batch unless every example has the same `keys`. If it returns false, only the first
  // example's result matters. See Note [Following the first example].
  virtual bool require_agreement(const Tensor& keys, const char* reason) const = 0;
  // Reruns the mapped function on each example alone.
  [[noreturn]] void separate(const char* reason) const;
  // Declares that `copy` is being returned where a loop would return a view of `source`.
  virtual void stands_in_for_view(const Tensor& copy, const Tensor& source) const = 0;
  // Declares that the caller will raise unless `verdict` is `passing`. See Note [Caught errors].
  virtual void decides_check(const Tensor& verdict, bool passing) const = 0;

 protected:
  Call(const OperatorHandle& op, const Schema& schema, Stack& stack, const Level& level,
       const SymInt& batch_size, Randomness randomness);
  ~Call() = default;

  // Throws the signal that abandons the run.
  virtual void split_into_examples(const std::string& reason) const = 0;

 private:
  const Schema& schema_;
  const Level& level_;
  Stack& stack_;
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

// Note [Limits]
// A rule hands a kernel the work of all examples, which may be more than a CUDA kernel can take.
// An operator then has a limit, and its rule gets as many examples at a time as fit.

// One example adds `each` to something of which the kernel takes at most `most`.
struct Load {
  SymInt each;
  int64_t most;
};
using Loads = c10::SmallVector<Load, 2>;
using Limit = std::function<Loads(Call&)>;

// Like `RegisterRules`. The operator must have a rule, and neither write nor return a view.
struct C10_EXPORT RegisterLimits {
  RegisterLimits(std::initializer_list<std::pair<std::vector<const char*>, Limit>> families);
};

// Unless 0, it stands for every `most`, on any device. For the tests.
inline std::atomic<int64_t> shrunk_limit = 0;

// What `_grouped_mm` takes.
inline constexpr int64_t kMostExpertGroups = 1023;

// Whether a backward pass at some lower level may reach `value`.
C10_EXPORT bool may_need_gradient(const Tensor& value);

namespace rules {
// The rule of every operator that torch tags as pointwise.
C10_EXPORT void pointwise(Call& call);
}  // namespace rules

}  // namespace torchext
