#include "transforms/run.h"

#include <c10/core/InferenceMode.h>

#include <list>

#include "transforms/inner_autograd.h"
#include "transforms/wrapper.h"

namespace torchext {
namespace {

// Adds a wrapper-visible run to `level` for the life of the scope.
class Running {
 public:
  explicit Running(LevelPtr level);
  Running(const Running&) = delete;
  ~Running();

 private:
  LevelPtr level_;
};

Running::Running(LevelPtr level) : level_(std::move(level)) {
  std::lock_guard lock(level_->mutex);
  if (level_->runs++ == 0) {
    Wrapper::wake_all(*level_);
  }
}

Running::~Running() {
  // Freed after the lock, since freeing a tensor can wait for the GIL.
  std::vector<Tensor> released;
  Debts unpaid;
  std::lock_guard lock(level_->mutex);
  if (--level_->runs == 0) {
    released = Wrapper::retire_all(*level_);
    unpaid = std::exchange(level_->debts, {});
  }
}

// The other way round works, since torch.func unwraps its tensors before our key sees a call.
void check_outside_functorch() {
  TORCH_CHECK(!c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode),
              "torchext's transforms cannot be nested in those of torch.func (or torch.vmap). Use "
              "torchext for every transform in the nest.");
}

// Autograd gives a view new history, after its base has been written, only when someone asks for
// it. It does so by replaying the view, which needs the level to be running.
void renew_views(Level& level) {
  std::vector<Tensor> stale;
  {
    std::lock_guard lock(level.mutex);
    for (Wrapper* wrapper = level.wrappers; wrapper; wrapper = wrapper->next()) {
      const auto* meta = static_cast<torch::autograd::AutogradMeta*>(wrapper->autograd_meta());
      const auto* view = meta && meta->is_view_
                             ? static_cast<const torch::autograd::DifferentiableViewMeta*>(meta)
                             : nullptr;
      // For the other kinds of view, asking is an error.
      if (view && view->has_bw_view() &&
          view->get_creation_meta() == torch::autograd::CreationMeta::DEFAULT &&
          view->get_attr_version() != wrapper->version_counter().current_version()) {
        stale.emplace_back(
            c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(wrapper));
      }
    }
  }
  for (const Tensor& view : stale) {
    view.grad_fn();
  }
}

void run_and_settle(const FramePtr& frame, c10::function_ref<void()> body) {
  Level& level = *frame->level;
  Running running(frame->level);
  const bool settles = !level.differentiates() && level.runs == 1;
  try {
    FrameScope scope(frame);
    body();
    if (level.kind == Transform::kGrad) {
      renew_views(level);
    }
  } catch (...) {
    if (settles) {
      cancel_debts(level);
    }
    throw;
  }
  if (settles) {
    level.split ? cancel_debts(level) : settle_debts(frame->level);
  }
}

}  // namespace

void run_in_level(const LevelPtr& level, c10::function_ref<void()> body) {
  check_outside_functorch();
  const auto frame = c10::make_intrusive<Frame>(level);
  if (!level->differentiates()) {
    return run_and_settle(frame, body);
  }
  // Whatever switched autograd off outside applies to the levels below, and not to this one.
  const auto caller = c10::impl::tls_local_dispatch_key_set();
  const bool below_autograd = caller.excluded_.has(DispatchKey::AutogradFunctionality);
  frame->grad_mode = c10::GradMode::is_enabled() && !below_autograd;
  frame->fw_grad_mode = c10::AutogradState::get_tls_state().get_fw_grad_mode() && !below_autograd;

  c10::InferenceMode autograd_on(false);
  c10::impl::tls_set_dispatch_key_excluded(DispatchKey::ADInplaceOrView, false);
  if (level->kind == Transform::kJvp) {
    c10::GradMode::set_enabled(frame->grad_mode);
  }
  run_and_settle(frame, body);
}

void run_in_frame(const FramePtr& frame, c10::function_ref<void()> body) {
  std::list<Running> running;
  for (const Frame* at = frame.get(); at; at = at->parent.get()) {
    running.emplace_front(at->level);
  }
  FrameScope scope(frame);
  body();
}

}  // namespace torchext
