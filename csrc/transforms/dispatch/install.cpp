#include "transforms/dispatch/install.h"

#include "core/keys.h"
#include "transforms/autograd/kernels.h"
#include "transforms/dispatch/front.h"
#include "transforms/dispatch/intercepts.h"
#include "transforms/dispatch/plain_pointwise.h"

namespace torchext {

void install_transforms(torch::CppFunction autograd_fallback) {
  for (const DispatchKey key : {keys::kFront, keys::kAlone, keys::kLevelAutograd, keys::kBack}) {
    keys::check_free(key, "transforms");
  }
  register_intercepts();
  keys::install(keys::kFront, torch::CppFunction::makeFromBoxedFunction<&front_kernel>());
  keys::install(keys::kAlone, torch::CppFunction::makeFallthrough());
  keys::install(keys::kLevelAutograd, std::move(autograd_fallback));
  keys::install(keys::kBack,
                torch::CppFunction::makeFromBoxedFunction<&AutogradCall::back_kernel>());
  install_plain_pointwise();
}

}  // namespace torchext
