#include "transforms/value/run.h"

#include <list>

#include "transforms/value/wrapper.h"

namespace torchext {
namespace {

// Counts as one run of `level` for as long as it lives.
class Running {
 public:
  explicit Running(LevelPtr level) : level_(std::move(level)) {
    std::lock_guard lock(level_->mutex);
    ++level_->runs;
  }
  Running(const Running&) = delete;

  ~Running() {
    // Freed after the lock, since freeing a tensor can wait for the GIL.
    std::vector<Tensor> released;
    {
      std::lock_guard lock(level_->mutex);
      if (--level_->runs > 0) {
        return;
      }
      released = Wrapper::retire_all(*level_);
    }
    level_->stopped();
  }

 private:
  LevelPtr level_;
};

}  // namespace

void Level::refuse(std::string message) {
  note_refusal(message);
  TORCH_CHECK(false, message);
}

void Level::note_refusal(std::string message) {
  std::lock_guard lock(mutex);
  refusal_ = std::move(message);
}

std::string Level::take_refusal() {
  std::lock_guard lock(mutex);
  return std::exchange(refusal_, {});
}

void refuse_inside_torch_func() {
  // The other way round works, since torch.func unwraps its tensors before our key sees a call.
  TORCH_CHECK(!c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode),
              "torchext's transforms cannot be nested in those of torch.func (or torch.vmap). Use "
              "torchext for every transform in the nest.");
}

void run_in_level(const LevelPtr& level, c10::function_ref<void()> body) {
  refuse_inside_torch_func();
  const auto frame = std::make_shared<Frame>(level);
  Running running(level);
  if (level->runs > 1) {
    return level->run(*frame, body);
  }
  level->take_refusal();
  level->run(*frame, [&] {
    body();
    const std::string refusal = level->take_refusal();
    TORCH_CHECK(refusal.empty(), refusal, kCaught);
  });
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
