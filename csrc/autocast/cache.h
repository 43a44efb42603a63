#pragma once

#include <mutex>

#include "autocast/tripwire.h"
#include "core/prelude.h"

namespace torchext::autocast {

// Low-precision copies of weights, shared by all threads.
//
// An entry belongs to a storage and not to a tensor: that way `.data` and views find it, and no
// weak reference gets in the way of `swap_tensors`. A first cast is held only weakly, and so lasts
// while autograd needs it. The cache keeps a cast alive from the second request on.
//
// A source that could change unseen is cast at every request. An earlier cast that autograd still
// holds serves only if it is equal, which saves memory and no time.
class CastCache {
 public:
  struct Info {
    int64_t hits, misses, bytes;
  };

  // Whether `source` is a weight in memory that torch owns.
  static bool accepts(const Tensor& source);

  // Equals `source.to(dtype)`, with an autograd node of its own, so that the gradients of all
  // uses are summed in the source's precision. The call in progress has `references` to `source`.
  Tensor cast(const Tensor& source, at::ScalarType dtype, size_t references);

  // Drops the casts of anything that shares memory with `written`.
  void invalidate(const Tensor& written);
  void invalidate_all();

  // The same, for a write that may land at any later time: nothing more is cached from that memory.
  void distrust(const Tensor& written);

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
    // A cast queued on one stream may not be ready for another.
    c10::StreamId stream;
  };

  struct Entry {
    View view;
    int64_t version;
    WeakStorage cast;
    at::DimVector cast_strides;
    // Whether the source could have changed unseen since.
    bool unsure;
    // Null until the second request, and if unsure.
    c10::Storage kept;
  };

  struct Source {
    // Also keeps the address, which is the key, from being reused.
    WeakStorage storage;
    // A cast begun before a write finds another serial, or none, when it comes to be stored.
    int64_t serial;
    bool trusted = true;
    std::vector<Entry> entries;
    Tripwire wire;

    // Even a dead storage is still an object. Locking `storage` could wait for the GIL.
    c10::StorageImpl& impl() const { return *storage._unsafe_get_target(); }
  };

  void store(const Tensor& source, int64_t serial, Entry entry);

  // These need the lock.
  Source& source_of(const c10::Storage& storage);
  bool watch(Source& known, const View& view, int64_t version);
  Tensor reuse(const Tensor& source, const Source& known, Entry& entry);
  void keep(const Tensor& source, const Source& known, Entry& entry, const c10::Storage& cast);
  void drop_entries(Source& source);
  void sweep();

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Source> sources_;
  // Of sources and entries. Read without the lock, so that writes to an empty cache are cheap.
  std::atomic<int64_t> count_{0};
  int64_t serials_ = 0, hits_ = 0, misses_ = 0, bytes_ = 0;
  int64_t count_after_sweep_ = 0, bytes_after_sweep_ = 0;
};

CastCache& cache();

// `source.to(dtype)`, whose backward would refuse the dense gradient that `mm` gives it.
Tensor cast_sparse(const Tensor& source, at::ScalarType dtype);

}  // namespace torchext::autocast
