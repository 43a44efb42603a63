// Note [Wrappers]
// A wrapper is a tensor as one level sees it. It reports the *logical* shape, that of one example,
// and holds the *physical* value: a plain tensor, or a wrapper of a lower level. A batch dimension
// is always the first. Each wrapper and each value is a *layer* of the tensor, and every layer has
// autograd metadata of its own, which is what keeps the derivatives of different levels apart.
//
// A tensor that is no wrapper of a level is an *outsider* to it: a constant, which all examples
// share. Once its level has stopped, a wrapper acts as its value, unless it is batched.
//
// A wrapper's keys are its value's plus `Python`, which makes torch's formulas treat it as a
// subclass, and the front key, which brings it to us even on a thread that is in no transform.
#pragma once

#include "core/arguments.h"
#include "transforms/value/frame.h"
#include "transforms/value/lineage.h"
#include "transforms/value/operand.h"

namespace torchext {

struct Subset;
using SubsetPtr = std::shared_ptr<Subset>;

class Wrapper final : public c10::TensorImpl {
 public:
  Wrapper(LevelPtr level, Tensor value, bool batched);
  ~Wrapper() override;

  // Null unless `tensor` is a wrapper.
  static Wrapper* of(const Tensor& tensor) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    const bool marked = (impl->key_set() & c10::python_ks) == DispatchKeySet(DispatchKey::Python);
    return marked && typeid(*impl) == typeid(Wrapper) ? static_cast<Wrapper*>(impl) : nullptr;
  }

  // Null unless `tensor` is a wrapper of `level`.
  static Wrapper* of(const Tensor& tensor, const Level& level) {
    Wrapper* wrapper = of(tensor);
    return wrapper && wrapper->level_.get() == &level ? wrapper : nullptr;
  }

  const LevelPtr& level() const { return level_; }
  const Tensor& value() const { return catch_up().value_; }
  bool batched() const { return catch_up().batched_; }

  // The value as the levels below know it.
  Tensor inner() const { return level_->unwrap(*this); }

  void rebind(Tensor value, bool batched);

  // Made inside the transformed function, or a view of such a tensor. See Note [Fresh tensors].
  bool fresh = false;
  // Set while this wrapper is fresh, has no batch dimension yet, and shares memory with another.
  LineagePtr lineage;
  // The examples that it was made for; null for all.
  SubsetPtr subset;
  // Its level's, when it was made. A view is newer than its `subset` says.
  int64_t epoch;
  // Depends on random numbers that were drawn for each example.
  bool drawn = false;
  // Its tangent depends on one that was computed under `no_grad`.
  bool crossed_no_grad = false;

  // As a level ends, turns its constants back into plain tensors. Returns references that are to be
  // dropped outside the level's lock.
  static std::vector<Tensor> retire_all(Level& level);
  // If this is a constant made inside, it becomes its own value, and returns true.
  bool leave_level();
  Wrapper* next() const { return next_; }

  bool has_storage() const override;
  const c10::Storage& storage() const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool mutable_metadata) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool mutable_metadata) const override;
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& impl) override;
  void release_resources() override;

 private:
  const Wrapper& catch_up() const {
    if (C10_UNLIKELY(lineage)) {
      const_cast<Wrapper*>(this)->follow_lineage();
    }
    return *this;
  }
  void follow_lineage();
  void mirror_value();
  void dissolve();
  void sink();
  void link();
  void unlink();
  bool expose_memory();

  at::IntArrayRef sizes_custom() const override;
  at::IntArrayRef strides_custom() const override;
  int64_t dim_custom() const override;
  int64_t numel_custom() const override;
  int64_t storage_offset_custom() const override;
  SymIntArrayRef sym_sizes_custom() const override;
  SymIntArrayRef sym_strides_custom() const override;
  SymInt sym_numel_custom() const override;
  SymInt sym_storage_offset_custom() const override;
  c10::SymBool sym_is_contiguous_custom(at::MemoryFormat format) const override;
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override;
  bool is_strides_like_custom(at::MemoryFormat format) const override;
  c10::Layout layout_impl() const override { return value_.layout(); }
  const char* tensorimpl_type_name() const override { return "torchext::Wrapper"; }

  // Null once dissolved.
  LevelPtr level_;
  Tensor value_;
  bool batched_;
  // The level's list of its wrappers.
  Wrapper* next_ = nullptr;
  Wrapper** link_ = nullptr;
};

// Open while torch's kernel of a view runs on wrappers. Its shallow copies are no `.data`.
struct InViewKernel : VisitScope<InViewKernel> {};

// `value` is what the wrapper is to hold. See `Level::to_held`.
Tensor wrap(const LevelPtr& level, Tensor value, bool batched);

// Wraps a tensor from outside the level, so that autograd notices writes made through either.
Tensor wrap_outsider(const LevelPtr& level, const Tensor& value, bool batched = false);

// Wraps a result of the level's own.
Tensor wrap_fresh(const LevelPtr& level, Tensor value, bool batched);

// `tensor` with `level` taken off it.
inline Operand operand_of(const Tensor& tensor, const Level& level) {
  const Wrapper* wrapper = Wrapper::of(tensor, level);
  return wrapper ? Operand{wrapper->inner(), wrapper->batched()} : Operand{tensor};
}

// The same, with a batch dimension if the level maps examples.
Tensor for_every_example(const Tensor& tensor, const Level& level);

// Replaces wrappers whose level is not on `frame`'s stack with their values, or raises.
void drop_ended_levels(Tensor& tensor, Frame* frame);

// The plain tensor under every wrapper.
Tensor innermost(Tensor tensor);

// Whether that tensor's class has a `__torch_dispatch__`.
bool holds_python_subclass(const Tensor& tensor);

// Whether `test` holds for `tensor` or for any value under it.
template <class Test>
bool any_layer(const Tensor& tensor, Test&& test) {
  const Wrapper* wrapper = Wrapper::of(tensor);
  return test(tensor) || (wrapper && any_layer(wrapper->inner(), test));
}

template <class Test>
bool any_layer_of_any(Values values, Test&& test) {
  return any_tensor(values, [&](const Tensor& tensor) { return any_layer(tensor, test); });
}

// Calls `visit` on `tensor` and on each value under it.
template <class Visitor>
void for_each_layer(const Tensor& tensor, Visitor&& visit) {
  any_layer(tensor, [&](const Tensor& layer) {
    visit(layer);
    return false;
  });
}

inline bool is_batched(const Tensor& tensor) {
  const Wrapper* wrapper = Wrapper::of(tensor);
  return wrapper && wrapper->batched();
}

// Whether any level, or plain autograd below them, differentiates any of `values`.
bool is_differentiated(Values values);

}  // namespace torchext
