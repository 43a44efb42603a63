// Noticing a write that neither our kernel nor a version counter sees: one by compiled code, or
// through `.data` on a thread that has no region.
//
// Whoever writes to a storage must first ask it for a mutable pointer, and a storage has a slot for
// a callback that runs once at that moment. We put in one that does nothing. While it is there,
// nobody has asked. Older versions of torch lack the slot, and there a wire never trips.
#pragma once

#include <c10/core/impl/COW.h>

#include "core/prelude.h"

namespace torchext::autocast {

template <class Storage = c10::StorageImpl>
class BasicTripwire {
 public:
  static constexpr bool kWorks = requires(Storage& storage) { storage.clear_materializer(); };

  // Whether the slot is ours to use. Copy-on-write memory needs it for itself.
  bool can_watch(const Storage& storage) const {
    if constexpr (kWorks) {
      return set_ || !storage.has_materializer();
    }
    return true;
  }

  void set(Storage& storage) {
    if constexpr (kWorks) {
      if (!std::exchange(set_, true)) {
        storage.set_materializer([](Storage*) {});
      }
    }
  }

  bool tripped(Storage& storage) const {
    if constexpr (kWorks) {
      return set_ && (!storage.has_materializer() ||
                      c10::impl::cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks()));
    }
    return false;
  }

  void remove(Storage& storage) {
    if constexpr (kWorks) {
      if (set_ && !tripped(storage)) {
        storage.clear_materializer();
      }
    }
    set_ = false;
  }

 private:
  bool set_ = false;
};

// A template only so that `if constexpr` can discard what this version of torch lacks.
using Tripwire = BasicTripwire<>;

}  // namespace torchext::autocast
