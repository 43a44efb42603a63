#pragma once

#include "transforms/value/wrapper.h"

namespace torchext {

// All that there is to a wrapper except its data: the levels, and the history at each. Saved-tensor
// hooks get the plain data to pack, and this puts the rest back around what they unpack.
class Layers {
 public:
  explicit Layers(const Tensor& tensor);

  Tensor around(const Tensor& data) const;

 private:
  struct Layer {
    // Of the value inside.
    torch::autograd::Edge history;
    Tensor tangent;
    LevelPtr level;
    bool batched, drawn;
    SubsetPtr subset;
  };

  // Outermost first. Autograd restores the outermost history itself.
  std::vector<Layer> layers_;
};

}  // namespace torchext
