#pragma once

#include <mutex>

#include "core/prelude.h"

namespace torchext::autocast {

// Low-precision copies of weights, shared by all threads.
//
// An entry belongs to a storage and not to a tensor: that way `.data` and views find it, and no
// weak reference gets in the way of `swap_tensors`. A first cast is held only weakly, and so lasts
// while autograd needs it. The cache keeps a cast alive from the second request on.
class CastCache {
 public:
  struct Info {
    int64_t hits, misses, bytes;
  };

  // Whether `source` is a weight whose every change we can see.
  static bool accepts(const Tensor& source);

  // Equals `source.to(dtype)`, with an autograd node of its own, so that the gradients of all
  // uses are summed in the source's precision.
  Tensor cast(const Tensor& source, at::ScalarType dtype);

  // Drops the casts of anything that shares memory with `written`.
  void invalidate(const Tensor& written);

  bool empty() const { return count_.load(std::memory_order_relaxed) == 0; }
  void clear();
  void reset_counts();
  Info info();

 private:
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  // What must be the same for a cast to be reused.
  struct View {
    View(const Tensor& source, at::ScalarType to);
    bool operator==(const View&) const = default;

    const void* data;
    at::DimVector sizes, strides;
    at::ScalarType from, to;
  };

  struct Entry {
    View view;
    int64_t version;
    WeakStorage cast;
    at::DimVector cast_strides;
    // Null until the second request.
    c10::Storage kept;
  };

  struct Source {
    // Also keeps the address, which is the key, from being reused.
    WeakStorage storage;
    std::vector<Entry> entries;
  };

  Tensor find(const Tensor& source, const View& view);
  void insert(const Tensor& source, View view, const Tensor& cast);
  void forget(const Source& source);
  void sweep();

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Source> sources_;
  std::atomic<int64_t> count_{0};
  int64_t hits_ = 0, misses_ = 0, bytes_ = 0;
  int64_t count_after_sweep_ = 0, bytes_after_sweep_ = 0;
};

CastCache& cache();

}  // namespace torchext::autocast
