#pragma once

#include <ATen/SavedTensorHooks.h>

#include "transforms/host.h"

namespace torchext {

// Runs saved-tensor hooks through an adapter for as long as it lives. See `saved_tensors.py`.
class AdaptedHooks {
 public:
  AdaptedHooks(ThreadState& thread, Frame& frame) : thread_(thread) {
    const size_t count = at::SavedTensorDefaultHooks::get_tls_state().stack.size();
    active_ = count > 0 && !thread.hooks_adapted && c10::GradMode::is_enabled();
    if (active_) {
      FramePtr owner = FramePtr::reclaim_copy(&frame);
      while (owner && owner->outer_hooks >= count) {
        owner = FramePtr(owner->parent);
      }
      host().push_adapted_hooks(FramePtr::reclaim_copy(&frame), owner);
      thread.hooks_adapted = true;
    }
  }
  ~AdaptedHooks() {
    if (active_) {
      thread_.hooks_adapted = false;
      at::SavedTensorDefaultHooks::pop_hooks();
    }
  }

 private:
  ThreadState& thread_;
  bool active_;
};

// For code inside a transform that saves tensors for backward and is no operator.
inline void run_with_adapted_hooks(c10::function_ref<void()> body) {
  AdaptedHooks hooks(thread_state(), *current_frame());
  body();
}

}  // namespace torchext
