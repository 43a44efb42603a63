// Note [Levels]
// A level is one call of a transform. Each kind of level is a class with its own state, and shared
// code knows only the interface below:
//
//   Level
//   ├── DerivativeLevel        grad and jvp. Has an autograd graph of its own.
//   └── TransparentLevel       Lets its caller's autograd through.
//       ├── VmapLevel
//       └── FunctionalizeLevel
//
// An operator meets the innermost level first. The level's *front* does what must see wrappers,
// such as autograd. Its *back* takes the wrappers off, and calls the operator again one level down.
//
// A level outlives its call for as long as any of its wrappers does, and may run again: a backward
// pass re-enters a vmap to run the hooks and `autograd.Function`s that were met inside it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <mutex>
#include <thread>

#include "core/compat.h"

namespace torchext {

class Wrapper;
struct Frame;
struct Lineage;
struct Step;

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

class Level : public std::enable_shared_from_this<Level> {
 public:
  explicit Level(const char* name) : name(name) {}
  virtual ~Level() = default;

  // ---- Running

  // Calls `body` with `frame`, a new frame of this level, on top of the stack.
  virtual void run(Frame& frame, c10::function_ref<void()> body) = 0;
  // The last of its runs has ended.
  virtual void stopped() {}
  bool running() const { return runs > 0; }
  // Raises for what would work without this level. If the function catches that, it takes a path
  // that it otherwise would not, so the error is raised again when it returns.
  [[noreturn]] void refuse(std::string message);
  // The same, for an error that is already on its way.
  void note_refusal(std::string message);
  std::string take_refusal();

  // ---- Operators. Each replaces the arguments on the stack with the results.

  virtual void front(const Step& step, DispatchKeySet ks) = 0;
  virtual void back(const Step& step) = 0;
  // For a node that is made by hand: whether the level's graph is to have one for a use of `input`.
  virtual bool prepare_to_record(const Tensor& input) const = 0;

  // ---- Wrappers. The defaults are in `wrapper.cpp`.

  // How many examples a batched wrapper holds; null if the level has no such wrappers.
  virtual const SymInt* examples() const { return nullptr; }
  // An argument of the transformed function.
  virtual Tensor wrap_input(const Tensor& value, bool batched) = 0;
  // What a wrapper holds for a value of the levels below, and the way back.
  virtual Tensor to_held(Tensor value) const { return value; }
  virtual Tensor unwrap(const Wrapper& wrapper) const;
  // What `wrapper` shares with a new alias of it. See Note [Fresh tensors].
  virtual c10::intrusive_ptr<Lineage> lineage_of(Wrapper& wrapper) const;
  // Whether a batched wrapper that outlives the level stands for its first example's value.
  virtual bool is_for_first(const Wrapper&) const { return false; }
  // Whether the memory of `wrapper`'s value holds more than the wrapper shows.
  virtual bool hides_memory(const Wrapper&) { return false; }

  // ---- What happens to wrappers outside operators

  // Code that no level can follow, such as NumPy, is about to get the memory.
  virtual void will_lend_memory(Wrapper&) {}
  // `wrapper.data = ...`
  virtual void will_replace_data(const Wrapper&) {}
  // `copy` is becoming some wrapper's `.data`, and must lose its history at the levels below.
  virtual void cut_history(Wrapper& copy) const;
  // See Note [Two graphs].
  virtual bool is_transparent() const { return false; }
  // A level above writes to `target`, and will hand down only an out-of-place operator.
  virtual void written_above(const Tensor& /*target*/) {}
  // The autograd nodes with these sequence numbers have saved their tensors through hooks.
  virtual void note_hooked_saves(uint64_t /*first*/, uint64_t /*end*/) {}
  // Called under `mutex`, for a wrapper that has autograd metadata.
  virtual void wrapper_died(const Wrapper&) {}

  const char* const name;
  const int64_t id = next_id_++;
  std::atomic<int> runs{0};
  // Whether any of its wrappers holds only some of the examples.
  std::atomic<bool> narrowed{false};
  // How many subsets it has opened.
  int64_t epoch = 0;
  // How often a wrapper of this level was asked for memory that it could not show.
  std::atomic<int> memory_refusals{0};

  // Guards `wrappers`, and any state of a subclass that autograd's threads reach.
  SpinLock mutex;
  // The head of the list of this level's wrappers.
  Wrapper* wrappers = nullptr;

 private:
  std::string refusal_;
  static inline std::atomic<int64_t> next_id_{1};
};

using LevelPtr = std::shared_ptr<Level>;

inline constexpr const char* kCaught =
    " (The function caught this error, which it would not have met outside the transform.)";

}  // namespace torchext

// As `TORCH_CHECK`, by `Level::refuse`.
#define TORCHEXT_REFUSE_UNLESS(level, condition, ...) \
  (C10_LIKELY(condition) ? void() : (level).refuse(c10::str(__VA_ARGS__)))
