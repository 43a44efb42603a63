#include "transforms/autograd/adapted_hooks.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>

#include "transforms/value/host.h"

namespace torchext {
namespace {

thread_local const AdaptedHooks* innermost_adapter = nullptr;

const auto& hook_stack() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack;
}

const void* top_pack_hook() {
  const c10::SafePyObject& pack = hook_stack().top().first;
  return pack.ptr(&pack.pyinterpreter());
}

}  // namespace

bool AdaptedHooks::are_needed() {
  return !hook_stack().empty() && c10::GradMode::is_enabled();
}

AdaptedHooks::AdaptedHooks(Frame& frame) {
  if (!are_needed()) {
    return;
  }
  outer_ = innermost_adapter;
  if (outer_ && outer_->pack_ == top_pack_hook() && outer_->frame_->find(*frame.level)) {
    return;
  }
  FramePtr owner = share(&frame);
  while (owner && owner->outer_hooks >= hook_stack().size()) {
    owner = FramePtr(owner->parent);
  }
  host().push_adapted_hooks(share(&frame), owner);
  frame_ = &frame;
  first_node_ = at::sequence_number::peek();
  pack_ = top_pack_hook();
  innermost_adapter = this;
}

AdaptedHooks::~AdaptedHooks() {
  if (frame_) {
    innermost_adapter = outer_;
    at::SavedTensorDefaultHooks::pop_hooks();
    for (const Frame* at = frame_; at; at = at->parent.get()) {
      at->level->note_hooked_saves(first_node_, at::sequence_number::peek());
    }
  }
}

}  // namespace torchext
