#include "transforms/vmap/unobserved.h"

#include "core/keys.h"
#include "transforms/value/shortcuts.h"
#include "transforms/value/wrapper.h"

namespace torchext {
namespace {

bool is_ordinary(DispatchKeySet ks) {
  constexpr DispatchKeySet ordinary =
      DispatchKeySet({DispatchKey::Dense, DispatchKey::BackendSelect, DispatchKey::ADInplaceOrView,
                      DispatchKey::AutogradFunctionality, keys::kFront, keys::kAlone,
                      keys::kAutocast, keys::kFallback}) |
      DispatchKeySet(DispatchKeySet::RAW, c10::full_backend_mask) | c10::autocast_dispatch_keyset;
  return (ks | ordinary) == ordinary;
}

}  // namespace

bool is_unobserved(const Frame& frame) {
  return takes(Shortcut::kUnobserved) && !frame.parent &&
         is_ordinary(c10::impl::tls_local_dispatch_key_set().included_);
}

bool is_unobserved(const Tensor& value) {
  return is_ordinary(value.key_set()) && !has_tangent(value) &&
         !(value.requires_grad() && c10::GradMode::is_enabled());
}

bool is_unobserved(Values arguments, const Frame& frame) {
  return is_unobserved(frame) && !any_tensor(arguments, [](const Tensor& tensor) {
           const Wrapper* wrapper = Wrapper::of(tensor);
           return !is_unobserved(wrapper ? wrapper->value() : tensor);
         });
}

}  // namespace torchext
