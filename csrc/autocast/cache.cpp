#include "autocast/cache.h"

#include <ATen/ops/equal.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "core/arguments.h"
#include "core/compat.h"
#include "core/keys.h"
#include "core/operators.h"

namespace torchext::autocast {
namespace {

struct CastBackward : torch::autograd::Node {
  explicit CastBackward(const Tensor& source)
      : Node(torch::autograd::collect_next_edges(source)), dtype(source.scalar_type()) {}

  std::string name() const override { return "CachedCastBackward"; }

  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override {
    return {grads[0].defined() ? grads[0].to(dtype) : Tensor()};
  }

  const at::ScalarType dtype;
};

constexpr DispatchKeySet kOrdinary =
    DispatchKeySet({DispatchKey::Dense, DispatchKey::ADInplaceOrView}) |
    c10::autograd_dispatch_keyset | c10::autocast_dispatch_keyset;

bool is_ordinary(const Tensor& tensor) {
  return ((tensor.key_set() - kOrdinary).raw_repr() & ~uint64_t{c10::full_backend_mask}) == 0 &&
         tensor.has_storage();
}

// Others write to shared memory without telling anyone. torch forbids resizing what it borrowed
// (from NumPy, DLPack or a file) or lent to NumPy, and what another process maps has a context.
bool shows_every_write(const Tensor& tensor) {
  const c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  return storage.resizable() && c10::impl::cow::has_simple_data_ptr(storage);
}

// A DLPack export leaves no mark, but it holds a tensor on the memory. So there may be one wherever
// a reference to the storage, to `source` or to its base is not accounted for.
bool may_be_exported(const Tensor& source, size_t references) {
  const auto in_python = [](auto* impl) { return impl->pyobj_slot()->load_pyobj() != nullptr; };
  const auto exceeds = [&](const Tensor& tensor, size_t known) {
    const bool accumulates = torch::autograd::impl::try_get_grad_accumulator(tensor) != nullptr;
    return tensor.use_count() > known + in_python(tensor.unsafeGetTensorImpl()) + accumulates;
  };
  const c10::Storage& storage = source.storage();
  const size_t of_storage = in_python(storage.unsafeGetStorageImpl());
  // The base has a reference from its view, and one from `base_of`.
  return storage.use_count() > of_storage + (source.is_view() ? 2 : 1) ||
         exceeds(source, references) || (source.is_view() && exceeds(base_of(source), 2));
}

// By their bits, which tell the zeros apart and let a NaN equal itself.
bool is_same_cast(const Tensor& one, const Tensor& other) {
  c10::impl::ExcludeDispatchKeyGuard plain(DispatchKeySet({keys::kFront, keys::kAutocast}));
  const at::ScalarType bits = one.itemsize() == 2 ? at::kShort : at::kInt;
  return at::equal(one.view(bits), other.view(bits));
}

c10::StreamId stream_of(c10::Device device) {
  return device.is_cpu() ? 0 : c10::impl::VirtualGuardImpl(device.type()).getStream(device).id();
}

// Our transforms' wrappers carry the `Python` key too, but have a `TensorImpl` of their own.
bool is_python_subclass(const Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return tensor.key_set().has(DispatchKey::Python) && typeid(impl) == typeid(c10::TensorImpl);
}

bool has_own_memory(const Tensor& tensor) {
  return !tensor.key_set().has(DispatchKey::Python) && tensor.has_storage();
}

// A plain value that any later use can share, whatever its grad mode or transform.
Tensor make_cast(const Tensor& source, at::ScalarType dtype) {
  c10::InferenceMode ordinary_tensors(false);
  c10::AutoGradMode no_history(false);
  c10::impl::ExcludeDispatchKeyGuard plain(DispatchKeySet({keys::kFront, keys::kAutocast}));
  return source.to(dtype);
}

Tensor with_history(Tensor cast, const Tensor& source) {
  if (source.requires_grad() && c10::GradMode::is_enabled() &&
      !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality)) {
    torch::autograd::set_history(cast, make_node<CastBackward>(source));
  }
  return cast;
}

// Copy-on-write needs the slot that holds a tripwire, on any thread, and asserts if it is taken.
void before_lazy_clone(const OperatorHandle& op, DispatchKeySet ks, Stack* stack) {
  cache().invalidate(stack->back().toTensor());
  op.redispatchBoxed(ks & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect),
                     stack);
}

void make_way_for_lazy_clones() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    keys::install(DispatchKey::BackendSelect, find_operator("_lazy_clone"),
                  c10::KernelFunction::makeFromBoxedFunction<&before_lazy_clone>());
  });
}

}  // namespace

CastCache& cache() {
  static auto* instance = new CastCache();
  return *instance;
}

Tensor cast_sparse(const Tensor& source, at::ScalarType dtype) {
  const bool plain = !source.key_set().has(DispatchKey::Python);
  return plain ? with_history(make_cast(source, dtype), source) : source.to(dtype);
}

CastCache::View::View(const Tensor& source, at::ScalarType to)
    : data(source.const_data_ptr()),
      sizes(source.sizes()),
      strides(source.strides()),
      from(source.scalar_type()),
      to(to),
      stream(stream_of(source.device())) {}

bool CastCache::accepts(const Tensor& source) {
  // Tracers and selective checkpointing count on seeing every cast.
  constexpr DispatchKeySet watchers({DispatchKey::Tracer, DispatchKey::Functionalize,
                                     DispatchKey::FuncTorchDynamicLayerFrontMode});
  return is_ordinary(source) && shows_every_write(source) && !has_tangent(source) &&
         base_of(source).is_leaf() && !c10::impl::dispatch_mode_enabled() &&
         !c10::impl::tls_local_dispatch_key_set().included_.has_any(watchers) &&
         !may_be_captured(source.device());
}

Tensor CastCache::cast(const Tensor& source, at::ScalarType dtype, size_t references) {
  if constexpr (Tripwire::kWorks) {
    make_way_for_lazy_clones();
  }
  View view(source, dtype);
  // Read before the cast, which another thread's write may overtake.
  const int64_t version = version_of(source);
  // No source has this one, so a cast of memory that is not watched will not be stored.
  int64_t serial = 0;
  bool unsure = true, hit = false;
  Tensor result;
  {
    std::lock_guard lock(mutex_);
    Source& known = source_of(source.storage());
    if (watch(known, view, version)) {
      serial = known.serial;
      const auto entry = std::ranges::find(known.entries, view, &Entry::view);
      if (entry != known.entries.end() && entry->version == version) {
        result = reuse(source, known, *entry);
        hit = result.defined() && !entry->unsure;
      }
      // Any later export trips the wire.
      unsure = !hit && (!Tripwire::kWorks || may_be_exported(source, references));
    }
    ++(hit ? hits_ : misses_);
  }
  if (!hit) {
    Tensor fresh = make_cast(source, dtype);
    if (!result.defined() || !is_same_cast(result, fresh)) {
      result = std::move(fresh);
    }
    store(source, serial,
          {std::move(view),
           version,
           result.storage().getWeakStorageImpl(),
           at::DimVector(result.strides()),
           unsure,
           {}});
  }
  return with_history(std::move(result), source);
}

CastCache::Source& CastCache::source_of(const c10::Storage& storage) {
  if (const auto found = sources_.find(storage.unsafeGetStorageImpl()); found != sources_.end()) {
    return found->second;
  }
  // Doubling keeps the dead no larger than the living, at constant cost for each insertion.
  if (count_ > 2 * count_after_sweep_ + 32 || bytes_ > 2 * bytes_after_sweep_) {
    sweep();
  }
  ++count_;
  Source fresh{storage.getWeakStorageImpl(), ++serials_};
  return sources_.emplace(storage.unsafeGetStorageImpl(), std::move(fresh)).first->second;
}

// Whether a write to this memory from now on will be noticed.
bool CastCache::watch(Source& known, const View& view, int64_t version) {
  if (known.wire.tripped(known.impl())) {
    // A version is counted once the write is over. Otherwise the pointer may still be in use.
    const auto entry = std::ranges::find(known.entries, view, &Entry::view);
    known.trusted = entry != known.entries.end() && entry->version != version;
    drop_entries(known);
  }
  if (!known.trusted || !known.wire.can_watch(known.impl())) {
    return false;
  }
  known.wire.set(known.impl());
  return true;
}

Tensor CastCache::reuse(const Tensor& source, const Source& known, Entry& entry) {
  c10::Storage storage(entry.cast.lock());
  if (!storage) {
    return {};
  }
  if (!entry.kept) {
    keep(source, known, entry, storage);
  }
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), DispatchKeySet(source.options().computeDispatchKey()),
      c10::scalarTypeToTypeMeta(entry.view.to));
  result.unsafeGetTensorImpl()->set_sizes_and_strides(entry.view.sizes, entry.cast_strides);
  return result;
}

// Overlapping or expanded views could otherwise hold many times the memory that they show.
void CastCache::keep(const Tensor& source, const Source& known, Entry& entry,
                     const c10::Storage& cast) {
  size_t total = cast.nbytes();
  for (const Entry& other : known.entries) {
    total += other.kept ? other.kept.nbytes() : 0;
  }
  if (!entry.unsure && total <= source.storage().nbytes()) {
    entry.kept = cast;
    bytes_ += cast.nbytes();
  }
}

void CastCache::store(const Tensor& source, int64_t serial, Entry entry) {
  std::lock_guard lock(mutex_);
  const auto found = sources_.find(source.storage().unsafeGetStorageImpl());
  if (found == sources_.end() || found->second.serial != serial) {
    return;
  }
  auto& entries = found->second.entries;
  const auto old = std::ranges::find(entries, entry.view, &Entry::view);
  if (old == entries.end()) {
    // Slices of a large tensor, such as the batches of a data set, must not pile up either.
    constexpr size_t kViewsPerStorage = 256;
    if (entries.size() < kViewsPerStorage) {
      entries.push_back(std::move(entry));
      ++count_;
    }
    return;
  }
  const bool second_request = old->version == entry.version;
  bytes_ -= old->kept ? old->kept.nbytes() : 0;
  *old = std::move(entry);
  if (second_request) {
    keep(source, found->second, *old, c10::Storage(old->cast.lock()));
  }
}

void CastCache::drop_entries(Source& source) {
  for (const Entry& entry : source.entries) {
    bytes_ -= entry.kept ? entry.kept.nbytes() : 0;
    --count_;
  }
  source.entries.clear();
  source.wire.remove(source.impl());
  source.serial = ++serials_;
}

void CastCache::sweep() {
  for (auto item = sources_.begin(); item != sources_.end();) {
    if (item->second.storage.expired()) {
      drop_entries(item->second);
      item = sources_.erase(item);
      --count_;
    } else {
      ++item;
    }
  }
  count_after_sweep_ = count_;
  bytes_after_sweep_ = bytes_;
}

void CastCache::invalidate(const Tensor& written) {
  if (count_ == 0) {
    return;
  }
  if (is_python_subclass(written)) {
    // It passes the write to tensors of its own choice, with our key and version counting off.
    invalidate_all();
  } else if (has_own_memory(written)) {
    // A write to a wrapper comes here again, as a write to what it holds.
    std::lock_guard lock(mutex_);
    const auto found =
        sources_.find(written.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
    if (found != sources_.end()) {
      drop_entries(found->second);
    }
  }
}

void CastCache::invalidate_all() {
  std::lock_guard lock(mutex_);
  for (auto& [_, source] : sources_) {
    drop_entries(source);
  }
}

void CastCache::distrust(const Tensor& written) {
  if (!has_own_memory(written)) {
    return invalidate(written);
  }
  std::lock_guard lock(mutex_);
  Source& source = source_of(written.unsafeGetTensorImpl()->unsafe_storage());
  drop_entries(source);
  source.trusted = false;
}

void CastCache::clear() {
  // Declared first, so that the memory is released after the lock.
  decltype(sources_) dropped;
  std::lock_guard lock(mutex_);
  dropped.swap(sources_);
  for (auto& [_, source] : dropped) {
    source.wire.remove(source.impl());
  }
  count_ = bytes_ = count_after_sweep_ = bytes_after_sweep_ = 0;
}

void CastCache::reset_counts() {
  std::lock_guard lock(mutex_);
  hits_ = misses_ = 0;
}

CastCache::Info CastCache::info() {
  std::lock_guard lock(mutex_);
  sweep();
  return {hits_, misses_, bytes_};
}

}  // namespace torchext::autocast
