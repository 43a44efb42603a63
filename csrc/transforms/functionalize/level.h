// `functionalize` as a level. Its wrappers hold torch's `FunctionalTensorWrapper`s, and its back
// runs torch's Functionalize kernels on them.
#pragma once

#include "transforms/autograd/transparent_level.h"

namespace torchext {

class FunctionalizeLevel final : public TransparentLevel {
 public:
  explicit FunctionalizeLevel(bool keep_views)
      : TransparentLevel("functionalize"), keep_views_(keep_views) {}

  void back(const Step& step) override;
  Tensor to_held(Tensor value) const override;
  Tensor unwrap(const Wrapper& wrapper) const override;
  void will_replace_data(const Wrapper& wrapper) override;
  Tensor wrap_input(const Tensor& value, bool batched) override;
  void cut_history(Wrapper& copy) const override;
  void stopped() override;

  // Raises if `tensor` should have history, and the pass could not give it any.
  void check_history(const Tensor& tensor) const;

  // Whether the function changed `wrapped`, which it was given for `input`.
  bool has_changed(const Tensor& wrapped, const Tensor& input) const;
  // Repeats those changes on `input`.
  void write_back(const Tensor& wrapped, const Tensor& input) const;

 private:
  // An in-place change of an argument's shape.
  struct Reshape {
    OperatorHandle op;
    Stack arguments;
  };

  // The caller's tensor, and the functional one that stands for it.
  struct Input {
    Tensor original, functional;
    // How many of its writes the original has.
    size_t generation = 0;
  };

  // A functional tensor that `detach` made. The reference keeps its address from being reused.
  struct Detached {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    bool lost_history = false;
  };

  void update_captured_aliases(const Step& step);
  void note_detached(const Tensor& functional) const;
  // Null unless `tensor` is a result of `detach`, or a view of one.
  Detached* detached_base(const Tensor& tensor) const;
  void run_keeping_history(const Step& step) const;
  const Wrapper& argument(const Tensor& wrapped) const;
  void note_reshape(const Step& step);
  void run_pass(const Step& step) const;

  const bool keep_views_;
  std::unordered_map<const Wrapper*, std::vector<Reshape>> reshapes_;
  // By their memory.
  std::unordered_map<const void*, std::vector<Input>> inputs_;
  mutable std::unordered_map<const c10::TensorImpl*, Detached> detached_;
};

}  // namespace torchext
