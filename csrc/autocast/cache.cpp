#include "autocast/cache.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "core/arguments.h"
#include "core/compat.h"
#include "core/keys.h"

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

int64_t version_of(const Tensor& tensor) {
  return tensor.is_inference() ? -1 : tensor._version();
}

// A plain value that any later use can share, whatever its grad mode or transform.
Tensor make_cast(const Tensor& source, at::ScalarType dtype) {
  c10::InferenceMode ordinary_tensors(false);
  c10::AutoGradMode no_history(false);
  c10::impl::ExcludeDispatchKeyGuard plain(DispatchKeySet({keys::kFront, keys::kAutocast}));
  return source.to(dtype);
}

}  // namespace

CastCache& cache() {
  static auto* instance = new CastCache();
  return *instance;
}

CastCache::View::View(const Tensor& source, at::ScalarType to)
    : data(source.const_data_ptr()),
      sizes(source.sizes()),
      strides(source.strides()),
      from(source.scalar_type()),
      to(to) {}

bool CastCache::accepts(const Tensor& source) {
  // Tracers and selective checkpointing count on seeing every cast.
  constexpr DispatchKeySet watchers({DispatchKey::Tracer, DispatchKey::Functionalize,
                                     DispatchKey::FuncTorchDynamicLayerFrontMode});
  return is_ordinary(source) && !has_tangent(source) &&
         (source.is_view() ? source._base().is_leaf() : source.is_leaf()) &&
         !c10::impl::dispatch_mode_enabled() &&
         !c10::impl::tls_local_dispatch_key_set().included_.has_any(watchers);
}

Tensor CastCache::cast(const Tensor& source, at::ScalarType dtype) {
  View view(source, dtype);
  Tensor result = find(source, view);
  if (!result.defined()) {
    result = make_cast(source, dtype);
    insert(source, std::move(view), result);
  }
  if (source.requires_grad() && c10::GradMode::is_enabled()) {
    torch::autograd::set_history(result, make_node<CastBackward>(source));
  }
  return result;
}

Tensor CastCache::find(const Tensor& source, const View& view) {
  std::lock_guard lock(mutex_);
  const auto found = sources_.find(source.storage().unsafeGetStorageImpl());
  if (found == sources_.end()) {
    return {};
  }
  for (Entry& entry : found->second.entries) {
    if (entry.view == view && entry.version == version_of(source)) {
      c10::Storage storage(entry.cast.lock());
      if (!storage) {
        break;
      }
      if (!entry.kept) {
        entry.kept = storage;
        bytes_ += storage.nbytes();
      }
      ++hits_;
      Tensor result = at::detail::make_tensor<c10::TensorImpl>(
          std::move(storage), DispatchKeySet(source.options().computeDispatchKey()),
          c10::scalarTypeToTypeMeta(view.to));
      result.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes, entry.cast_strides);
      return result;
    }
  }
  return {};
}

void CastCache::insert(const Tensor& source, View view, const Tensor& cast) {
  std::lock_guard lock(mutex_);
  ++misses_;
  // Doubling keeps the dead no larger than the living, at constant cost for each insertion.
  if (count_ > 2 * count_after_sweep_ + 16 || bytes_ > 2 * bytes_after_sweep_) {
    sweep();
  }
  const c10::Storage& storage = source.storage();
  auto& entries =
      sources_.try_emplace(storage.unsafeGetStorageImpl(), Source{storage.getWeakStorageImpl(), {}})
          .first->second.entries;
  Entry entry{std::move(view),
              version_of(source),
              cast.storage().getWeakStorageImpl(),
              at::DimVector(cast.strides()),
              {}};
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
  if (old->version == entry.version) {
    entry.kept = cast.storage();
    bytes_ += entry.kept.nbytes();
  }
  bytes_ -= old->kept ? old->kept.nbytes() : 0;
  *old = std::move(entry);
}

void CastCache::forget(const Source& source) {
  for (const Entry& entry : source.entries) {
    bytes_ -= entry.kept ? entry.kept.nbytes() : 0;
    --count_;
  }
}

void CastCache::sweep() {
  std::erase_if(sources_, [&](const auto& item) {
    const bool dead = item.second.storage.expired();
    if (dead) {
      forget(item.second);
    }
    return dead;
  });
  count_after_sweep_ = count_;
  bytes_after_sweep_ = bytes_;
}

void CastCache::invalidate(const Tensor& written) {
  // A write to a wrapper or a subclass comes here again, as a write to what it holds.
  if (written.key_set().has(DispatchKey::Python) || !written.has_storage()) {
    return;
  }
  std::lock_guard lock(mutex_);
  const auto found =
      sources_.find(written.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  if (found != sources_.end()) {
    forget(found->second);
    sources_.erase(found);
  }
}

void CastCache::clear() {
  // Declared first, so that the memory is released after the lock.
  decltype(sources_) dropped;
  std::lock_guard lock(mutex_);
  dropped.swap(sources_);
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
