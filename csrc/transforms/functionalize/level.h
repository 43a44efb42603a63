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
  // The functional tensor must stay the one that writes reach.
  void cut_history(Wrapper&) const override {}

  // Whether the function changed `wrapped`, which it was given for `input`.
  bool has_changed(const Tensor& wrapped, const Tensor& input) const;
  // Repeats those changes on `input`.
  void write_back(const Tensor& wrapped, const Tensor& input) const;

 private:
  // An in-place change of an argument's shape.
  struct Reshape {
    const Wrapper* wrapper;
    OperatorHandle op;
    Stack arguments;
  };

  const Wrapper& argument(const Tensor& wrapped) const;
  void note_reshape(const Step& step);
  void run_pass(const Step& step) const;

  const bool keep_views_;
  std::vector<Reshape> reshapes_;
};

}  // namespace torchext
