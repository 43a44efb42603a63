#include "transforms/level.h"

#include <ATen/SavedTensorHooks.h>

#include "core/carried.h"
#include "core/keys.h"

namespace torchext {
namespace {

const Carried<FramePtr> carried_frame("torchext.frame");

std::atomic<int64_t> next_level_id{1};

}  // namespace

Level::Level(Transform kind) : kind(kind), id(next_level_id++) {}

const char* Level::name() const {
  constexpr const char* names[] = {"vmap", "grad", "jvp", "functionalize"};
  return names[static_cast<int>(kind)];
}

Frame::Frame(LevelPtr level)
    : level(std::move(level)),
      parent(FramePtr::reclaim_copy(current_frame())),
      depth(parent ? parent->depth + 1 : 1),
      outer_hooks(at::SavedTensorDefaultHooks::get_tls_state().stack.size()) {
  TORCH_CHECK(depth <= kMaxDepth, this->level->name(), ": transforms nest at most ", kMaxDepth,
              " deep. Check for a transformed function that calls itself without end.");
}

Frame* Frame::find(const Level& wanted) {
  Frame* frame = this;
  while (frame && frame->level.get() != &wanted) {
    frame = frame->parent.get();
  }
  return frame;
}

ThreadState& thread_state() {
  thread_local ThreadState state;
  return state;
}

Frame* current_frame() {
  const ThreadState& thread = thread_state();
  if (thread.known) {
    return thread.frame;
  }
  const FramePtr* carried = carried_frame.get();
  return carried ? carried->get() : nullptr;
}

FrameScope::FrameScope(FramePtr frame)
    : frame_(std::move(frame)),
      saved_(thread_state()),
      carried_(carried_frame.exchange(frame_)),
      included_(c10::impl::tls_is_dispatch_key_included(keys::kFront)) {
  thread_state() = {.frame = frame_.get(), .known = true};
  // Also with no frame: a live wrapper relies on the thread to bring it to the front.
  c10::impl::tls_set_dispatch_key_included(keys::kFront, true);
}

FrameScope::~FrameScope() {
  c10::impl::tls_set_dispatch_key_included(keys::kFront, included_);
  carried_frame.set(std::move(carried_));
  thread_state() = saved_;
}

Descend::Descend()
    : thread_(thread_state()),
      autograd_(c10::AutogradState::get_tls_state()),
      keys_(c10::impl::raw_local_dispatch_key_set),
      saved_(thread_),
      saved_keys_(keys_),
      grad_mode_(autograd_.get_grad_mode()),
      fw_grad_mode_(autograd_.get_fw_grad_mode()) {
  move_to(nullptr);
}

Descend::Descend(const Frame& frame) : Descend() {
  if (frame.parent) {
    move_to(frame.parent.get());
  }
  autograd_.set_grad_mode(grad_mode_ && frame.grad_mode);
  autograd_.set_fw_grad_mode(fw_grad_mode_ && frame.fw_grad_mode);
}

void Descend::move_to(Frame* frame) {
  thread_.frame = frame;
  thread_.known = true;
  thread_.pending = nullptr;
  thread_.offered = nullptr;
  const DispatchKeySet front(keys::kFront);
  keys_.set_included(frame ? keys_.included() | front : keys_.included() - front);
}

Descend::~Descend() {
  thread_ = saved_;
  keys_ = saved_keys_;
  autograd_.set_grad_mode(grad_mode_);
  autograd_.set_fw_grad_mode(fw_grad_mode_);
}

Frame* frame_of(const Level& level) {
  Frame* frame = current_frame();
  return frame ? frame->find(level) : nullptr;
}

}  // namespace torchext
