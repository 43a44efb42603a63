// An operator and its batching rule, in a library other than torchext's.
#include "transforms/call.h"

namespace {

at::Tensor centre(const at::Tensor& x) {
  return x.sub(x.mean());
}

TORCH_LIBRARY(torchext_native_rule, library) {
  library.def("centre(Tensor x) -> Tensor");
  library.impl("centre", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, centre));
}

void centre_each(torchext::Call& call) {
  const at::Tensor x = call.batched(0);
  const at::Tensor rows = x.reshape_symint({call.batch_size, -1});
  call.returns(rows.sub(rows.mean(1, /*keepdim=*/true)).view_as(x));
}

const torchext::RegisterRules registered({{{"torchext_native_rule::centre"}, centre_each}});

}  // namespace
