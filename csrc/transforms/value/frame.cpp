#include "transforms/value/frame.h"

#include <ATen/SavedTensorHooks.h>

#include "core/keys.h"

namespace torchext {
namespace {

using Objects = at::impl::ThreadLocalPythonObjects;
using torch::autograd::get_current_graph_task_id;

const std::string kCarriedFrame = "torchext.frame";

// See Note [The stack of levels].
struct Cache {
  Frame* frame = nullptr;
  Visit visit;
};
thread_local Cache cache;

}  // namespace

Frame::Frame(LevelPtr level)
    : SafePyObject(nullptr, nullptr),
      level(std::move(level)),
      parent(share(current_frame())),
      depth(parent ? parent->depth + 1 : 1),
      outer_hooks(at::SavedTensorDefaultHooks::get_tls_state().stack.size()),
      outer_pass(get_current_graph_task_id()) {
  TORCH_CHECK(depth <= kMaxDepth, this->level->name, ": transforms nest at most ", kMaxDepth,
              " deep. Check for a transformed function that calls itself without end.");
}

Frame* Frame::find(const Level& wanted) {
  Frame* frame = this;
  while (frame && frame->level.get() != &wanted) {
    frame = frame->parent.get();
  }
  return frame;
}

Frame* current_frame() {
  if (const Cache& cached = cache; cached.visit.pass == get_current_graph_task_id()) {
    return cached.frame;
  }
  return Objects::contains(kCarriedFrame) ? static_cast<Frame*>(Objects::get(kCarriedFrame).get())
                                          : nullptr;
}

Frame* frame_of(const Level& level) {
  Frame* frame = current_frame();
  return frame ? frame->find(level) : nullptr;
}

Visit Visit::current() {
  return {cache.visit.scope, get_current_graph_task_id()};
}

FrameSwitch::FrameSwitch(const FramePtr& frame) {
  Cache& cached = cache;
  const int pass = get_current_graph_task_id();
  if (cached.visit.pass == pass) {
    outer_ = share(cached.frame);
  } else if (Objects::contains(kCarriedFrame)) {
    outer_ = Objects::get(kCarriedFrame);
  }
  Objects::set(kCarriedFrame, frame);
  cached_ = std::exchange(cached.frame, frame.get());
  visit_ = std::exchange(cached.visit, {this, pass});
}

FrameSwitch::~FrameSwitch() {
  cache = {cached_, visit_};
  outer_ ? Objects::set(kCarriedFrame, std::move(*outer_)) : erase_thread_object(kCarriedFrame);
}

FrameScope::FrameScope(const FramePtr& frame)
    : FrameSwitch(frame), included_(c10::impl::tls_is_dispatch_key_included(keys::kFront)) {
  // Also with no frame: a live wrapper relies on the thread to bring it to the front.
  c10::impl::tls_set_dispatch_key_included(keys::kFront, true);
}

FrameScope::~FrameScope() {
  c10::impl::tls_set_dispatch_key_included(keys::kFront, included_);
}

Descend::Descend(const FramePtr& target)
    : FrameSwitch(target),
      autograd_(c10::AutogradState::get_tls_state()),
      keys_(c10::impl::raw_local_dispatch_key_set),
      outer_keys_(keys_),
      grad_mode_(autograd_.get_grad_mode()),
      fw_grad_mode_(autograd_.get_fw_grad_mode()) {
  const DispatchKeySet front(keys::kFront);
  const DispatchKeySet included = keys_.included().remove(keys::kAlone);
  keys_.set_included(target ? included | front : included - front);
}

Descend::Descend(const Frame& frame) : Descend(frame.parent) {
  autograd_.set_grad_mode(grad_mode_ && frame.grad_mode);
  autograd_.set_fw_grad_mode(fw_grad_mode_ && frame.fw_grad_mode);
}

Descend::~Descend() {
  keys_ = outer_keys_;
  autograd_.set_grad_mode(grad_mode_);
  autograd_.set_fw_grad_mode(fw_grad_mode_);
}

}  // namespace torchext
