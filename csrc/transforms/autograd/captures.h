// Note [Captured tensors]
// An `autograd.Function` may use tensors that it is not given. A reentrant checkpoint reaches its
// parameters that way, and sends them gradients by a `backward()` of its own, which no level would
// find. So its forward and its backward are watched, and such a pass raises.
#pragma once

#include <unordered_map>

#include "transforms/ops/schema.h"
#include "transforms/value/wrapper.h"

namespace torchext {

// By identity. It keeps no tensor alive, and yet no address in it is reused.
class WeakTensorSet {
 public:
  // Returns whether it is new.
  bool insert(const Tensor& tensor) {
    return entries_.try_emplace(tensor.unsafeGetTensorImpl(), tensor.getIntrusivePtr()).second;
  }
  bool contains(const Tensor& tensor) const {
    return entries_.contains(tensor.unsafeGetTensorImpl());
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  std::unordered_map<const c10::TensorImpl*, Weak> entries_;
};

// Sees the operators that this thread calls while it lives, but not their parts.
class OperatorWatch {
 public:
  OperatorWatch(const OperatorWatch&) = delete;
  virtual ~OperatorWatch() { innermost_ = outer_; }

  static OperatorWatch* innermost() { return innermost_; }
  // Runs an operator by `call`.
  static void watch(const OperatorHandle& op, const Schema& schema, Stack& stack,
                    c10::function_ref<void()> call);
  // For an input of a Function or of a transform, whose results cannot be followed.
  static void note_use(const Tensor& tensor);
  // A backward pass from `roots` is about to add to the `.grad` of every leaf that it reaches.
  virtual void will_accumulate(const std::vector<Tensor>& /*roots*/) const {}

 protected:
  OperatorWatch() = default;

 private:
  virtual void before(const std::vector<Tensor>& arguments) = 0;
  // `follows` is whether the results could have a derivative by the arguments.
  virtual void after(const std::vector<Tensor>& results, bool follows) = 0;
  virtual void saw_escape(const Tensor& tensor) = 0;

  static inline thread_local OperatorWatch* innermost_ = nullptr;
  OperatorWatch* const outer_ = std::exchange(innermost_, this);
  bool in_operator_ = false;
};

class ForwardWatch final : public OperatorWatch {
 public:
  explicit ForwardWatch(const std::vector<Tensor>& inputs);

  // The layers that are older than this object, may have derivatives, and are not the inputs'.
  std::vector<Tensor> captured;

 private:
  void before(const std::vector<Tensor>& arguments) override;
  void after(const std::vector<Tensor>& results, bool follows) override;
  void saw_escape(const Tensor& tensor) override;

  const uint64_t since_;
  // Of the operator that is running.
  std::vector<Tensor> pending_;
  WeakTensorSet known_;
};

// The level has usually ended, so autograd no longer records its wrappers. This follows them.
class BackwardWatch final : public OperatorWatch {
 public:
  BackwardWatch(const Level& level, std::string function, bool has_captured)
      : level_(level), function_(std::move(function)), is_lost_(has_captured) {}
  ~BackwardWatch() override;

  void will_accumulate(const std::vector<Tensor>& roots) const override;

 private:
  void before(const std::vector<Tensor>& arguments) override;
  void after(const std::vector<Tensor>& results, bool follows) override;
  void saw_escape(const Tensor& tensor) override;
  bool depends_on_level(const Tensor& tensor) const;

  const Level& level_;
  const std::string function_;
  // Whether any pass would lose a gradient.
  bool is_lost_;
  bool has_dependent_argument_ = false, has_included_key_ = false;
  WeakTensorSet dependents_;
};

}  // namespace torchext
