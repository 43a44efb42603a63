#include "transforms/autograd/adoption.h"

namespace torchext {

void Adopted::add(const LevelPtr& level, const Tensor& outsider) {
  // Nothing tells which other tensors are its views.
  TORCHEXT_REFUSE_UNLESS(
      *level, !innermost(outsider).is_inference(), level->name,
      ": a value that is being differentiated cannot be written into an inference tensor "
      "from outside the function. Write into a clone() of it.");
  if (Tensor known = outsider; !replace(known)) {
    wrappers_.push_back(wrap_outsider(level, base_of(outsider)));
  }
}

bool Adopted::replace(Tensor& tensor) const {
  const Tensor base = base_of(tensor);
  const auto found = std::ranges::find_if(wrappers_, [&](const Tensor& wrapper) {
    return Wrapper::of(wrapper)->value().is_same(base);
  });
  if (found == wrappers_.end()) {
    return false;
  }
  if (tensor.is_same(base)) {
    tensor = *found;
    return true;
  }
  const auto& view = torch::autograd::impl::get_view_autograd_meta(tensor)->get_backward_view();
  tensor = view.has_view_fn() ? view.view_fn()(*found)
                              : found->as_strided_symint(tensor.sym_sizes(), tensor.sym_strides(),
                                                         tensor.sym_storage_offset());
  return true;
}

}  // namespace torchext
