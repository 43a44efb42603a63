#pragma once

#include "transforms/vmap/level.h"

namespace torchext {

// The examples that some tensors differ over, here and now, with those tensors' plain values.
class Examples {
 public:
  struct Axis {
    std::shared_ptr<VmapLevel> level;
    SubsetPtr subset;
  };

  explicit Examples(const std::vector<Tensor>& tensors);

  // Of tensor `i`, with a leading dimension for each axis.
  const Tensor& values(size_t i) const { return values_.at(i); }
  // The per-example tensor that has these values.
  Tensor wrap(const Tensor& values) const;
  // Notes that the values are to steer the function. See Note [Reading draws].
  void will_be_read() const;
  // Something has raised for some of them. See Note [Caught errors].
  void note_error() const;
  // Whether some examples appear twice.
  bool padded() const;

  // The vmap levels that batch any of the tensors, outermost first.
  std::vector<Axis> axes;
  at::DimVector sizes;

 private:
  std::vector<Tensor> values_;
  bool drawn_ = false;
};

// For a tensor whose examples must all agree: what they agree on, as a plain tensor.
Tensor agreed_value(const Tensor& tensor);

// Wraps `values`, which has a leading dimension for each of `axes`.
Tensor wrap_along(c10::ArrayRef<Examples::Axis> axes, Tensor values, bool drawn);

}  // namespace torchext
