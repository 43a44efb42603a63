#include "transforms/value/wrapper.h"

#include <ATen/FunctionalTensorWrapper.h>
#include <c10/core/Contiguity.h>

#include "core/keys.h"
#include "transforms/value/host.h"

namespace torchext {
namespace {

// What `is_conj()`, `is_sparse()` and the like read, and the backend that picks autocast's key.
constexpr DispatchKeySet kMirrored =
    DispatchKeySet({DispatchKey::Dense, DispatchKey::Sparse, DispatchKey::SparseCsr,
                    DispatchKey::Quantized, DispatchKey::MkldnnCPU, DispatchKey::Conjugate,
                    DispatchKey::Negative, DispatchKey::ZeroTensor}) |
    DispatchKeySet(DispatchKeySet::RAW, c10::full_backend_mask) | c10::autocast_dispatch_keyset;

constexpr DispatchKeySet kOwn({DispatchKey::Python, DispatchKey::AutogradFunctionality,
                               DispatchKey::ADInplaceOrView, keys::kFront});

// Forward mode compares the strides of a tensor and its tangent. A compressed sparse tensor has
// none, so its wrapper gives zeros, as one in the COO layout does.
constexpr std::array<int64_t, 64> kNoStrides{};

bool is_compressed(const Tensor& tensor) {
  return tensor.key_set().has(DispatchKey::SparseCsr) &&
         tensor.dim() <= static_cast<int64_t>(kNoStrides.size());
}

bool is_plain_constant(const Tensor& tensor) {
  return typeid(*tensor.unsafeGetTensorImpl()) == typeid(c10::TensorImpl) &&
         !tensor.key_set().has(DispatchKey::Python) && !tensor.is_inference() &&
         !tensor.requires_grad() && !has_tangent(tensor);
}

bool is_constant_wrapper(const Tensor& tensor) {
  const Wrapper* wrapper = Wrapper::of(tensor);
  return wrapper && wrapper->level()->running() && !wrapper->batched() && !tensor.requires_grad() &&
         !has_tangent(tensor);
}

// Autograd's own shallow copies keep the history of the levels below, and `Tensor.data` cuts it at
// every level. Only that and the kernel of a view such as `detach` ask for frozen metadata.
bool is_for_data(bool mutable_metadata) {
  return !mutable_metadata && !InViewKernel::current();
}

// Whether it has history, or has had a tangent. A view's tangent is worked out from its base's.
bool is_tracked(const c10::TensorImpl& impl) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(impl.autograd_meta());
  if (!meta || meta->requires_grad() || meta->fw_grad_ || !meta->is_view_) {
    return meta && (meta->requires_grad() || meta->fw_grad_);
  }
  const auto& view = static_cast<const torch::autograd::DifferentiableViewMeta&>(*meta);
  const auto* base = view.has_fw_view()
                         ? torch::autograd::impl::get_autograd_meta(view.get_forward_view().base_)
                         : nullptr;
  return base && base->fw_grad_;
}

}  // namespace

Wrapper::Wrapper(LevelPtr level, Tensor value, bool batched)
    : TensorImpl(value.key_set() & kMirrored, value.dtype(), value.device()),
      epoch(level->epoch),
      level_(std::move(level)),
      value_(std::move(value)),
      batched_(batched) {
  if (!version_counter_.enabled()) {
    // Never an inference tensor: a derivative can be taken in inference mode.
    version_counter_ = c10::VariableVersion(0);
  }
  set_custom_sizes_strides(SizesStridesPolicy::CustomSizes);
  link();
}

void Wrapper::link() {
  std::lock_guard lock(level_->mutex);
  mirror_value();
  link_ = &level_->wrappers;
  if ((next_ = std::exchange(*link_, this))) {
    next_->link_ = &next_;
  }
}

Wrapper::~Wrapper() {
  unlink();
}

void Wrapper::release_resources() {
  unlink();
  value_.reset();
  lineage.reset();
  subset.reset();
  TensorImpl::release_resources();
}

void Wrapper::unlink() {
  if (!level_) {
    return;
  }
  std::lock_guard lock(level_->mutex);
  if (link_) {
    if (autograd_meta() && level_->running()) {
      level_->wrapper_died(*this);
    }
    if ((*link_ = next_)) {
      next_->link_ = link_;
    }
    link_ = nullptr;
  }
}

void Wrapper::mirror_value() {
  key_set_ = (value_.key_set() & kMirrored) | kOwn;
  data_type_ = value_.dtype();
  device_opt_ = value_.device();
}

void Wrapper::rebind(Tensor value, bool batched) {
  value_ = std::move(value);
  batched_ = batched;
  storage_ = {};
  mirror_value();
}

void Wrapper::follow_lineage() {
  if (lineage->batched_value.defined()) {
    rebind(std::exchange(lineage, {})->batched_value, /*batched=*/true);
  }
}

std::vector<Tensor> Wrapper::retire_all(Level& level) {
  std::vector<Tensor> released;
  // These may be all that keeps `next` alive, as through a tensor that a graph has saved.
  std::vector<std::pair<LineagePtr, SubsetPtr>> held;
  for (Wrapper *wrapper = level.wrappers, *next; wrapper; wrapper = next) {
    if (wrapper->lineage || wrapper->subset) {
      held.emplace_back(wrapper->lineage, wrapper->subset);
    }
    next = wrapper->next_;
    if (Tensor value = wrapper->value(); wrapper->leave_level()) {
      released.push_back(std::move(value));
    }
  }
  return released;
}

bool Wrapper::leave_level() {
  if (!fresh || batched() || is_tracked(*this)) {
    return false;
  }
  if (is_plain_constant(value_)) {
    dissolve();
  } else if (is_constant_wrapper(value_)) {
    sink();
  } else {
    return false;
  }
  return true;
}

// A constant that outlives its level, such as a table that a module caches, becomes a plain tensor.
void Wrapper::dissolve() {
  unlink();
  set_custom_sizes_strides(SizesStridesPolicy::Default);
  copy_tensor_metadata(value_.unsafeGetTensorImpl(), this, version_counter(), true);
  key_set_ = value_.key_set();
  refresh_numel();
  value_.reset();
  lineage.reset();
  subset.reset();
  level_.reset();
}

// Takes the place of the wrapper inside, so that it can dissolve when that one's level ends.
void Wrapper::sink() {
  const Tensor inside = value_;
  Wrapper& other = *of(inside);
  unlink();
  level_ = other.level_;
  value_ = other.value_;
  fresh = other.fresh;
  subset = other.subset;
  lineage = level_->lineage_of(other);
  link();
}

// torch asks `has_storage()` before it takes a pointer, so this is when the memory is looked up.
bool Wrapper::expose_memory() {
  const Tensor below = inner();
  if (level_->hides_memory(*this) || !below.has_storage()) {
    ++level_->memory_refusals;
    if (batched() || any_layer(below, is_batched)) {
      release_storage_and_set_meta_custom_data_ptr_error_msg_(
          "vmap: a per-example tensor has no memory of its own. Use torch operators on it, or "
          "return it from the function.");
    }
    return false;
  }
  storage_ = innermost(below).storage();
  storage_offset_ = below.sym_storage_offset().maybe_as_int().value_or(0);
  return true;
}

bool Wrapper::has_storage() const {
  return level_ ? const_cast<Wrapper*>(this)->expose_memory() : TensorImpl::has_storage();
}

const c10::Storage& Wrapper::storage() const {
  if (!level_) {
    return TensorImpl::storage();
  }
  if (!is_cpu() && host().is_in_engine()) {
    // A gradient passes to another stream, and the allocator must hear of the whole batch's memory.
    return value().storage();
  }
  level_->will_lend_memory(const_cast<Wrapper&>(*this));
  const_cast<Wrapper*>(this)->storage_ = inner().storage();
  return storage_;
}

c10::intrusive_ptr<c10::TensorImpl> Wrapper::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool mutable_metadata) const {
  if (!level_) {
    return TensorImpl::shallow_copy_and_detach(version, mutable_metadata);
  }
  auto copy = c10::make_intrusive<Wrapper>(level_, value(), batched());
  copy->version_counter_ = version;
  copy->fresh = fresh;
  copy->drawn = drawn;
  copy->subset = subset;
  copy->lineage = level_->lineage_of(const_cast<Wrapper&>(*this));
  if (is_for_data(mutable_metadata)) {
    level_->cut_history(*copy);
  }
  if (C10_UNLIKELY(holds_python_subclass(value_))) {
    host().give_class(Tensor(copy));
  }
  return copy;
}

c10::intrusive_ptr<c10::TensorImpl> Wrapper::shallow_copy_and_detach(c10::VariableVersion&& version,
                                                                     bool mutable_metadata) const {
  return shallow_copy_and_detach(version, mutable_metadata);
}

// `self.data = other`. The front has checked that both belong to one level.
void Wrapper::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& impl) {
  if (!level_) {
    return TensorImpl::shallow_copy_from(impl);
  }
  auto& other = static_cast<Wrapper&>(*impl);
  rebind(other.value(), other.batched());
  fresh = other.fresh;
  subset = other.subset;
  lineage = level_->lineage_of(other);
}

at::IntArrayRef Wrapper::sizes_custom() const {
  return value_.sizes().slice(batched_);
}
at::IntArrayRef Wrapper::strides_custom() const {
  if (C10_UNLIKELY(is_compressed(value_))) {
    return at::IntArrayRef(kNoStrides).slice(0, value_.dim());
  }
  const auto strides = value().strides();
  return strides.slice(batched_);
}
int64_t Wrapper::dim_custom() const {
  return value_.dim() - batched_;
}
int64_t Wrapper::numel_custom() const {
  return c10::multiply_integers(sizes_custom());
}
int64_t Wrapper::storage_offset_custom() const {
  return value().storage_offset();
}
SymIntArrayRef Wrapper::sym_sizes_custom() const {
  return value_.sym_sizes().slice(batched_);
}
SymInt Wrapper::sym_storage_offset_custom() const {
  return value().sym_storage_offset();
}

SymIntArrayRef Wrapper::sym_strides_custom() const {
  if (C10_UNLIKELY(is_compressed(value_))) {
    return c10::fromIntArrayRefKnownNonNegative(strides_custom());
  }
  const auto strides = value().sym_strides();
  return strides.slice(batched_);
}

SymInt Wrapper::sym_numel_custom() const {
  SymInt count = 1;
  for (const SymInt& size : sym_sizes_custom()) {
    count *= size;
  }
  return count;
}

c10::SymBool Wrapper::sym_is_contiguous_custom(at::MemoryFormat format) const {
  if (!batched()) {
    return value_.sym_is_contiguous(format);
  }
  const auto sizes = sym_sizes_custom(), strides = sym_strides_custom();
  switch (format) {
    case at::MemoryFormat::ChannelsLast:
      return c10::_compute_channels_last_contiguous_2d(sizes, strides);
    case at::MemoryFormat::ChannelsLast3d:
      return c10::_compute_channels_last_contiguous_3d(sizes, strides);
    default:
      return c10::_compute_contiguous(sizes, strides, sym_numel_custom());
  }
}

c10::SymBool Wrapper::sym_is_non_overlapping_and_dense_custom() const {
  return c10::_compute_non_overlapping_and_dense(sym_sizes_custom(), sym_strides_custom());
}

bool Wrapper::is_strides_like_custom(at::MemoryFormat format) const {
  const auto sizes = sym_sizes_custom(), strides = sym_strides_custom();
  return (format == at::MemoryFormat::ChannelsLast &&
          c10::is_channels_last_strides_2d(sizes, strides)) ||
         (format == at::MemoryFormat::ChannelsLast3d &&
          c10::is_channels_last_strides_3d(sizes, strides));
}

Tensor Level::unwrap(const Wrapper& wrapper) const {
  return wrapper.value();
}

LineagePtr Level::lineage_of(Wrapper&) const {
  return {};
}

void Level::cut_history(Wrapper& copy) const {
  Descend below_all;  // A subclass detaches by calling operators.
  copy.rebind(copy.value().variable_data(), copy.batched());
  if (copy.lineage) {
    copy.lineage = Lineage::detached(std::move(copy.lineage));
  }
}

Tensor wrap(const LevelPtr& level, Tensor value, bool batched) {
  // It has no sizes, which torch asks a wrapper for even in code that must not throw.
  TORCHEXT_REFUSE_UNLESS(
      *level, !value.is_nested() || value.layout() != at::kStrided, level->name,
      ": a nested tensor cannot be transformed. Pad it with to_padded_tensor, or pass its "
      "components as a list.");
  const bool of_subclass = holds_python_subclass(value);
  Tensor wrapped = at::detail::make_tensor<Wrapper>(level, std::move(value), batched);
  if (C10_UNLIKELY(of_subclass)) {
    host().give_class(wrapped);
  }
  return wrapped;
}

Tensor wrap_outsider(const LevelPtr& level, const Tensor& value, bool batched) {
  Tensor wrapped = wrap(level, level->to_held(value), batched);
  if (const auto& version = value.unsafeGetTensorImpl()->version_counter(); version.enabled()) {
    wrapped.unsafeGetTensorImpl()->set_version_counter(version);
  }
  return wrapped;
}

Tensor wrap_fresh(const LevelPtr& level, Tensor value, bool batched) {
  Tensor wrapped = wrap(level, level->to_held(std::move(value)), batched);
  static_cast<Wrapper*>(wrapped.unsafeGetTensorImpl())->fresh = true;
  return wrapped;
}

Tensor for_every_example(const Tensor& tensor, const Level& level) {
  const Operand operand = operand_of(tensor, level);
  return operand.batched || !level.examples()
             ? operand.value
             : with_batch_dimension(operand.value, *level.examples());
}

void drop_ended_levels(Tensor& tensor, Frame* frame) {
  while (const Wrapper* wrapper = Wrapper::of(tensor)) {
    Level& level = *wrapper->level();
    if (frame && frame->find(level)) {
      return;
    }
    if (wrapper->batched() && !level.running() && level.is_for_first(*wrapper)) {
      tensor = wrapper->inner().select(0, 0);
      continue;
    }
    TORCH_CHECK(!wrapper->batched() || level.running(),
                "vmap: a per-example tensor was used after its vmap had ended. It escaped through "
                "an attribute, a global or a closure. Return it from the mapped function instead.");
    TORCHEXT_REFUSE_UNLESS(
        level,
        !level.running() || !(wrapper->batched() || tensor.requires_grad() || has_tangent(tensor)),
        level.name,
        ": a tensor of this transform was used where the transform does not apply. If that is "
        "another thread, call the transform on that thread, or hand it "
        "torchext.debug.unwrap(tensor). If it is a batching rule or an operator's kernel, pass the "
        "tensor as an argument.");
    tensor = wrapper->inner();
  }
}

Tensor innermost(Tensor tensor) {
  while (const Wrapper* wrapper = Wrapper::of(tensor)) {
    tensor = wrapper->inner();
  }
  return tensor;
}

bool holds_python_subclass(const Tensor& tensor) {
  if (!tensor.key_set().has_any(
          DispatchKeySet({DispatchKey::Python, DispatchKey::Functionalize}))) {
    return false;
  }
  if (!tensor.key_set().has(DispatchKey::Python)) {
    return holds_python_subclass(
        at::functionalization::impl::unsafeGetFunctionalWrapper(tensor)->value());
  }
  const Wrapper* wrapper = Wrapper::of(tensor);
  return !wrapper || holds_python_subclass(wrapper->value());
}

bool is_differentiated(Values values) {
  return (c10::GradMode::is_enabled() &&
          any_layer_of_any(values, std::mem_fn(&Tensor::requires_grad))) ||
         any_layer_of_any(values, has_tangent);
}

}  // namespace torchext
