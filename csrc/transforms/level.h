// A level is one call of a transform. A frame is a level's place on a thread's stack.
#pragma once

#include <ATen/core/Generator.h>

#include <mutex>
#include <thread>

#include "core/call_site.h"
#include "core/compat.h"

namespace torchext {

class Wrapper;

enum class Transform { kVmap, kGrad, kJvp, kFunctionalize };
enum class Randomness { kError, kSame, kDifferent };

// Which per-example weight gradients a backward pass keeps as products. See `deferred.py`.
enum class Deferral { kNone, kLarge, kAll };

inline constexpr int kMaxDepth = 64;

// Taken twice for every operator, and almost never contended. Its holder may take it again.
class SpinLock {
 public:
  void lock() {
    const std::thread::id self = std::this_thread::get_id();
    for (std::thread::id seen; !owner_.compare_exchange_strong(seen, self) && seen != self;
         seen = {}) {
      std::this_thread::yield();
    }
    ++depth_;
  }
  void unlock() {
    if (--depth_ == 0) {
      owner_.store({}, std::memory_order_release);
    }
  }

 private:
  std::atomic<std::thread::id> owner_;
  int depth_ = 0;
};

// Where each generator stood when a mapped function first drew from it. Under
// `randomness="same"` the chunks and reruns of one call share this, and start from there.
struct Seeds {
  std::vector<std::pair<at::Generator, Tensor>> states;
};

// A request to abandon a run of `vmap` and repeat it on groups of examples.
struct Split {
  // Examples with equal keys stay together. Undefined: every example runs alone.
  Tensor keys;
  std::string reason;
  CallSite site;
};

// An in-place change of shape that `functionalize` is to repeat on the caller's tensor.
struct Reshape {
  const Wrapper* wrapper;
  OperatorHandle op;
  Stack arguments;
};

// A copy that was handed out where a loop would give a view. That is exact until it, its source or
// another copy of that source is written.
struct ViewCopy {
  c10::weak_intrusive_ptr<c10::StorageImpl> source, copy;
  Tensor keys;
};

// What a level that does not differentiate owes to ordinary autograd when it ends.
struct Debts {
  struct Hooked {
    torch::autograd::Edge inner;
    torch::autograd::Edge outer;
    bool batched;
  };
  // Outside leaves whose `.grad` is per example for now, each with the `.grad` it had before.
  std::vector<std::pair<Tensor, Tensor>> leaves;
  // Mapped leaves, each with the gradient that a `backward()` inside the level sent it.
  std::vector<std::pair<Tensor, Tensor>> inputs;
  // Wrappers with hooks, which a `backward()` after the level must run too.
  std::vector<Hooked> hooks;
};

struct Level : c10::intrusive_ptr_target {
  explicit Level(Transform kind);

  bool is_vmap() const { return kind == Transform::kVmap; }
  // Such a level has a graph of its own. The others extend their caller's.
  bool differentiates() const { return kind == Transform::kGrad || kind == Transform::kJvp; }
  bool running() const { return runs > 0; }
  const char* name() const;

  const Transform kind;
  const int64_t id;
  // A level runs again when a backward pass needs it.
  std::atomic<int> runs{0};

  // Guards `wrappers`, `debts` and `view_copies`, which autograd's threads reach too.
  SpinLock mutex;
  Wrapper* wrappers = nullptr;
  Debts debts;

  // vmap
  SymInt batch_size = 0;
  Randomness randomness = Randomness::kError;
  std::shared_ptr<Seeds> seeds;
  Deferral deferral = Deferral::kNone;
  bool splittable = false;
  std::optional<Split> split;
  // An operator raised, perhaps for one example's sake. The function must not get over that for
  // all.
  std::optional<Split> failure;
  // Whether any wrapper, and whether the running operator, depends on numbers drawn per example.
  bool has_drawn = false;
  bool reading_draws = false;
  std::vector<ViewCopy> view_copies;
  // The first operator that changed a tensor made outside this run, which a rerun would repeat.
  std::string outside_write;

  // functionalize
  bool keep_views = true;
  std::vector<Reshape> reshapes;
};

using LevelPtr = c10::intrusive_ptr<Level>;

struct Frame : c10::intrusive_ptr_target {
  // Above the thread's current frame.
  explicit Frame(LevelPtr level);

  // This frame or the one below it that runs `wanted`; null if none does.
  Frame* find(const Level& wanted);

  const LevelPtr level;
  const c10::intrusive_ptr<Frame> parent;
  const int depth;
  // How many saved-tensor hooks were in force outside.
  const size_t outer_hooks;
  // Whether the levels below may record. A differentiating level keeps its caller's modes.
  bool grad_mode = true;
  bool fw_grad_mode = true;
};

using FramePtr = c10::intrusive_ptr<Frame>;

struct Operator;

// An operator inside one level's autograd kernels, with the caller's state for the back to restore.
struct Pending {
  const OperatorHandle& op;
  const Operator& facts;
  Frame& frame;
  c10::impl::LocalDispatchKeySet keys;
  bool grad_mode;
  bool fw_grad_mode;
  bool view_replay;
  // Whether the levels below have been given their part.
  bool descended = false;
};

struct ThreadState {
  // Until it is `known`, as on autograd's worker threads, the frame is the carried one.
  Frame* frame = nullptr;
  bool known = false;
  // The operator on its way from the front to the back.
  Pending* pending = nullptr;
  // The operator that autocast has been offered, and is about to send back.
  const Operator* offered = nullptr;
  bool hooks_adapted = false;
  bool index_deferred = false;
};

ThreadState& thread_state();

// The innermost transform of this thread; null outside all of them.
Frame* current_frame();

// Where `level` is on this thread's stack; null if it is not.
Frame* frame_of(const Level& level);

// Makes `frame` current, for Python code and for any backward pass that it starts.
class FrameScope {
 public:
  explicit FrameScope(FramePtr frame);
  FrameScope(const FrameScope&) = delete;
  ~FrameScope();

 private:
  FramePtr frame_;
  ThreadState saved_;
  std::optional<FramePtr> carried_;
  bool included_;
};

inline constexpr DispatchKeySet kTorchAutocast({DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA,
                                                DispatchKey::AutocastXPU,
                                                DispatchKey::AutocastMPS});

inline constexpr DispatchKeySet kTorchAutograd = c10::autograd_dispatch_keyset_with_ADInplaceOrView;

// Hands one operator to the levels below `frame`. Much cheaper than a `FrameScope`.
class Descend {
 public:
  explicit Descend(const Frame& frame);
  // Below every level.
  Descend();
  Descend(const Descend&) = delete;
  ~Descend();

  void exclude(DispatchKeySet keys) { keys_.set_excluded(keys_.excluded() | keys); }

 private:
  void move_to(Frame* frame);

  ThreadState& thread_;
  c10::AutogradState& autograd_;
  c10::impl::PODLocalDispatchKeySet& keys_;
  const ThreadState saved_;
  const c10::impl::PODLocalDispatchKeySet saved_keys_;
  const bool grad_mode_, fw_grad_mode_;
};

}  // namespace torchext
