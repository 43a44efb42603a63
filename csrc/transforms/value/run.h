// Starting and stopping levels.
#pragma once

#include "transforms/value/frame.h"

namespace torchext {

// Calls `body` inside `level`, on top of the thread's current stack.
void run_in_level(const LevelPtr& level, c10::function_ref<void()> body);

// Calls `body` on the stack that `frame` was the top of, even if its levels have ended since.
void run_in_frame(const FramePtr& frame, c10::function_ref<void()> body);

void refuse_inside_torch_func();

}  // namespace torchext
