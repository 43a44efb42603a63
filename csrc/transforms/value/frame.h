// Note [The stack of levels]
// A frame is a level's place on a thread's stack. Frames are immutable and point to their parents,
// so the top one stands for the whole stack, and any thread may hold it.
//
// The current frame lives in `at::ThreadLocalState`, which autograd copies to whichever thread runs
// a node: on a GPU, never the thread that called `backward()`. Every change of frame goes through
// `FrameScope` or `Descend`, and both write it there, so a backward pass runs in the frame that
// started it. A `thread_local` copy saves the lookup. It counts only within the backward pass that
// set it, since a device thread that waits for one pass serves others meanwhile.
#pragma once

#include "transforms/value/level.h"

namespace torchext {

inline constexpr int kMaxDepth = 64;

using FramePtr = std::shared_ptr<Frame>;

// The `SafePyObject` is empty. It is the one type that `at::ThreadLocalState` carries.
struct Frame : c10::SafePyObject, std::enable_shared_from_this<Frame> {
  // Above the thread's current frame.
  explicit Frame(LevelPtr level);

  // This frame or the one below it that runs `wanted`; null if none does.
  Frame* find(const Level& wanted);

  const LevelPtr level;
  const FramePtr parent;
  const int depth;
  // How many saved-tensor hooks were in force outside.
  const size_t outer_hooks;
  // The backward pass that the level was started in, or -1.
  const int outer_pass;
  // Whether the levels below may record. Set before the frame is entered.
  bool grad_mode = true;
  bool fw_grad_mode = true;
};

inline FramePtr share(Frame* frame) {
  return frame ? frame->shared_from_this() : nullptr;
}

// The innermost transform of this thread; null outside all of them.
Frame* current_frame();

// Where `level` is on this thread's stack; null if it is not.
Frame* frame_of(const Level& level);

// One stay of a thread in one frame. It ends at any change of frame or of backward pass.
struct Visit {
  const void* scope = nullptr;
  int pass = std::numeric_limits<int>::min();

  static Visit current();
  bool operator==(const Visit&) const = default;
};

// Changes the current frame for as long as it lives.
class FrameSwitch {
 public:
  FrameSwitch(const FrameSwitch&) = delete;

 protected:
  explicit FrameSwitch(const FramePtr& frame);
  ~FrameSwitch();

 private:
  // Null outside every transform, and empty if the thread has never been in one.
  std::optional<std::shared_ptr<c10::SafePyObject>> outer_;
  Frame* cached_;
  Visit visit_;
};

// Makes `frame` current, for Python code and for any backward pass that it starts.
class FrameScope : FrameSwitch {
 public:
  explicit FrameScope(const FramePtr& frame);
  ~FrameScope();

 private:
  const bool included_;
};

inline constexpr DispatchKeySet kTorchAutocast({DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA,
                                                DispatchKey::AutocastXPU,
                                                DispatchKey::AutocastMPS});

inline constexpr DispatchKeySet kTorchAutograd = c10::autograd_dispatch_keyset_with_ADInplaceOrView;

// Hands operators to the levels below `frame`, in the grad modes that those have.
class Descend : FrameSwitch {
 public:
  explicit Descend(const Frame& frame);
  // Below every level.
  Descend() : Descend(FramePtr()) {}
  ~Descend();

  void exclude(DispatchKeySet keys) { keys_.set_excluded(keys_.excluded() | keys); }

 private:
  explicit Descend(const FramePtr& target);

  c10::AutogradState& autograd_;
  c10::impl::PODLocalDispatchKeySet& keys_;
  const c10::impl::PODLocalDispatchKeySet outer_keys_;
  const bool grad_mode_, fw_grad_mode_;
};

// The base of a scope that one step of an operator opens for a later step, where torch's kernels
// lie between the two and can pass no argument of ours. Only the visit that opened it sees it.
template <class Scope>
class VisitScope {
 public:
  VisitScope(const VisitScope&) = delete;

  // The innermost one; null if there is none.
  static Scope* current() {
    VisitScope* scope = innermost_;
    return scope && scope->visit_ == Visit::current() ? static_cast<Scope*>(scope) : nullptr;
  }

 protected:
  VisitScope() : outer_(std::exchange(innermost_, this)), visit_(Visit::current()) {}
  ~VisitScope() { innermost_ = outer_; }

 private:
  static inline thread_local VisitScope* innermost_ = nullptr;
  VisitScope* const outer_;
  const Visit visit_;
};

}  // namespace torchext
