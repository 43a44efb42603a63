#pragma once

#include "transforms/value/frame.h"

namespace torchext {

// Runs the thread's saved-tensor hooks through an adapter, which `saved_tensors.py` explains, for
// as long as it lives. It does nothing if there are none, or if they are an adapter for `frame`
// already.
class AdaptedHooks {
 public:
  explicit AdaptedHooks(Frame& frame);
  AdaptedHooks(const AdaptedHooks&) = delete;
  ~AdaptedHooks();

  // Whether an operator would call any hook.
  static bool are_needed();

 private:
  // The frame that it adapts for, and the adapter's pack hook. Null if it does nothing.
  Frame* frame_ = nullptr;
  const void* pack_ = nullptr;
  const AdaptedHooks* outer_ = nullptr;
  uint64_t first_node_ = 0;
};

}  // namespace torchext
