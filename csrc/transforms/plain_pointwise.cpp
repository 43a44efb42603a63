#include "transforms/plain_pointwise.h"

#include <ATen/SavedTensorHooks.h>

#include "core/keys.h"
#include "core/operators.h"
#include "transforms/inner_autograd.h"
#include "transforms/operator.h"
#include "transforms/split.h"
#include "transforms/unobserved.h"

namespace torchext {
namespace {

// The frame of the running vmap, if the front would have nothing to do but go to the back.
Frame* quiet_frame(const OperatorHandle& op, DispatchKeySet ks) {
  const ThreadState& thread = thread_state();
  Frame* frame = current_frame();
  if (!frame || !frame->level->is_vmap() || thread.pending || thread.index_deferred ||
      ks.has_any(c10::autocast_dispatch_keyset) || ks.has(DispatchKey::ZeroTensor)) {
    return nullptr;
  }
  const Level& level = *frame->level;
  const bool quiet = !level.has_drawn && level.deferral != Deferral::kAll &&
                     level.batch_size != 0 && Operator::of(op).plain_pointwise &&
                     at::SavedTensorDefaultHooks::get_tls_state().stack.empty() && !is_printing() &&
                     !is_accumulating();
  return quiet ? frame : nullptr;
}

// Is shown each argument in turn.
class Survey {
 public:
  explicit Survey(const Level& level) : level_(level) {}

  void add(const at::Scalar&) {}
  void add(const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor, level_);
    if (!wrapper) {
      fits_ &= tensor.defined() && tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return;
    }
    // A scalar example would promote differently once it is a vector.
    const int64_t rank = wrapper->value().dim();
    fits_ &= wrapper->batched() && !wrapper->requires_grad() && rank >= 2 &&
             (rank_ < 0 || rank == rank_);
    rank_ = rank;
    unobserved_ &= is_unobserved(wrapper->value());
  }

  bool fits() const { return fits_ && rank_ >= 0; }
  bool unobserved() const { return unobserved_; }

 private:
  const Level& level_;
  int64_t rank_ = -1;
  bool fits_ = true, unobserved_ = true;
};

const at::Scalar& physical(const at::Scalar& number) {
  return number;
}
const Tensor& physical(const Tensor& tensor) {
  const Wrapper* wrapper = Wrapper::of(tensor);
  return wrapper ? wrapper->value() : tensor;
}

template <class... Args>
class Kernel : public c10::OperatorKernel {
 public:
  Kernel(const OperatorHandle& op, c10::KernelFunction front)
      : op_(op.typed<Tensor(const Args&...)>()), front_(std::move(front)) {}

  static bool suits(const c10::FunctionSchema& schema) {
    const c10::TypePtr types[] = {c10::getTypePtrCopy<Args>()...};
    return std::ranges::equal(schema.arguments(), types, [](const auto& given, const auto& type) {
      return *given.real_type() == *type;
    });
  }

  Tensor operator()(DispatchKeySet ks, const Args&... args) {
    if (Frame* frame = quiet_frame(op_, ks)) {
      Survey survey(*frame->level);
      (survey.add(args), ...);
      if (survey.fits()) {
        const bool unobserved = survey.unobserved() && is_unobserved(*frame);
        return wrap_fresh(frame->level, run(*frame, unobserved, args...), /*batched=*/true);
      }
    }
    return front_.call<Tensor, const Args&...>(op_, ks, args...);
  }

 private:
  Tensor run(Frame& frame, bool unobserved, const Args&... args) const {
    try {
      Descend below(frame);
      below.exclude(unobserved ? kTorchAutograd : DispatchKeySet());
      return op_.call(physical(args)...);
    } catch (const std::exception& error) {
      note_failure(*frame.level, error);
      throw;
    }
  }

  const c10::TypedOperatorHandle<Tensor(const Args&...)> op_;
  const c10::KernelFunction front_;
};

bool returns_one_new_tensor(const c10::FunctionSchema& schema) {
  const auto& returns = schema.returns();
  return returns.size() == 1 && returns[0].type()->kind() == c10::TensorType::Kind &&
         !schema.hasAnyAliasInfo();
}

template <class... Kernels>
void install_one_of(const OperatorHandle& op, const c10::KernelFunction& front) {
  const auto install = [&]<class Chosen>() {
    if (Chosen::suits(op.schema())) {
      keys::install(keys::kFront, op,
                    c10::KernelFunction::makeFromUnboxedFunctor<false, Chosen>(
                        std::make_unique<Chosen>(op, front)));
    }
  };
  (install.template operator()<Kernels>(), ...);
}

}  // namespace

void install_plain_pointwise(c10::KernelFunction front) {
  using at::Scalar;
  for (const OperatorHandle& op : aten_operators()) {
    if (op.hasTag(at::Tag::pointwise) && returns_one_new_tensor(op.schema())) {
      install_one_of<Kernel<Tensor>, Kernel<Tensor, Tensor>, Kernel<Tensor, Scalar>,
                     Kernel<Tensor, Tensor, Scalar>, Kernel<Tensor, Tensor, Tensor, Scalar>>(op,
                                                                                             front);
    }
  }
}

}  // namespace torchext
