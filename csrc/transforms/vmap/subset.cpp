#include "transforms/vmap/subset.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <ranges>

#include "transforms/value/shortcuts.h"

namespace torchext {

Subset::Subset(SubsetPtr outer, int64_t size, Rows rows)
    : parent(std::move(outer)), depth(depth_of(parent.get()) + 1), size(size), padded(true) {
  known_rows_.emplace_back(parent.get(), std::move(rows));
}

Subset::Subset(SubsetPtr outer, int64_t size, Tensor mask, bool side)
    : parent(std::move(outer)),
      depth(depth_of(parent.get()) + 1),
      size(size),
      padded(parent && parent->padded),
      mask_(std::move(mask)),
      side_(side) {}

Subset::~Subset() {
  // A loop makes a long chain, which must not be freed by recursion.
  while (parent && parent.use_count() == 1) {
    parent = SubsetPtr(std::move(parent->parent));
  }
}

Rows Subset::rows_in(const Subset* ancestor) {
  {
    std::lock_guard lock(mutex_);
    for (const auto& [known, rows] : known_rows_) {
      if (known == ancestor) {
        return rows;
      }
    }
  }
  Rows rows;
  if (ancestor == parent.get() && takes(Shortcut::kCopiedRows) && mask_.is_cpu() &&
      mask_.is_contiguous()) {
    rows.index = at::detail::empty_cpu({size.expect_int()}, at::kLong);
    const bool* sides = mask_.const_data_ptr<bool>();
    std::ranges::copy_if(std::views::iota(int64_t{0}, mask_.numel()),
                         rows.index.mutable_data_ptr<int64_t>(),
                         [&](int64_t i) { return sides[i] == side_; });
  } else if (ancestor == parent.get()) {
    Descend below_all;
    const Tensor chosen = side_ ? mask_ : mask_.logical_not();
    // Given the count, a GPU need not be waited for. Other devices may lack that kernel.
    rows.index = (chosen.is_cpu() || chosen.is_cuda() ? chosen.nonzero_static_symint(size)
                                                      : chosen.nonzero())
                     .view(-1);
  } else {
    Rows own = rows_in(parent.get()), outer = parent->rows_in(ancestor);
    std::optional<Descend> below_all;
    if (!padded) {
      below_all.emplace();
    }
    // One branch may have tested a tensor on a GPU, and the other a Python number.
    const c10::Device device = (own.index.is_cpu() ? outer : own).index.device();
    for (Tensor* each : {&own.index, &own.real, &outer.index, &outer.real}) {
      *each = each->defined() ? each->to(device) : *each;
    }
    rows = {outer.index.index_select(0, own.index), own.real};
    if (outer.real.defined()) {
      const Tensor real = outer.real.index_select(0, own.index);
      rows.real = own.real.defined() ? real.logical_and(own.real) : real;
    }
  }
  // A wrapper belongs to the outer vmap's present subset, and may not serve another.
  if (!Wrapper::of(rows.index)) {
    std::lock_guard lock(mutex_);
    known_rows_.emplace_back(ancestor, rows);
  }
  return rows;
}

Tensor Subset::places() {
  return padded ? Tensor() : rows_in(nullptr).index;
}

bool is_within(const Subset* inner, const Subset* outer) {
  while (outer && depth_of(inner) > outer->depth) {
    inner = inner->parent.get();
  }
  return !outer || inner == outer;
}

SubsetPtr common_ancestor(SubsetPtr a, SubsetPtr b) {
  while (a != b) {
    SubsetPtr& deeper = depth_of(a.get()) > depth_of(b.get()) ? a : b;
    deeper = SubsetPtr(deeper->parent);
  }
  return a;
}

bool has_values(const Tensor& tensor) {
  const Tensor plain = innermost(tensor);
  return !plain.is_meta() && !plain.key_set().has(DispatchKey::Python) &&
         !c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY) &&
         !c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE);
}

Wrapper* layer_at(const Tensor& tensor, const Level& level) {
  Wrapper* wrapper = Wrapper::of(tensor);
  while (wrapper && wrapper->level().get() != &level) {
    wrapper = Wrapper::of(wrapper->inner());
  }
  return wrapper;
}

}  // namespace torchext
