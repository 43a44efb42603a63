#include "transforms/dispatch/plain_pointwise.h"

#include "core/keys.h"
#include "core/operators.h"
#include "transforms/autograd/inner_tracers.h"
#include "transforms/dispatch/front.h"
#include "transforms/vmap/deferral.h"
#include "transforms/vmap/level.h"
#include "transforms/vmap/unobserved.h"

namespace torchext {
namespace {

// The innermost level, if it is a vmap that would take the call straight to the pointwise rule.
VmapLevel* level_with_nothing_to_add(const OperatorHandle& op, DispatchKeySet ks, Frame* frame) {
  VmapLevel* level = frame ? VmapLevel::of(*frame->level) : nullptr;
  if (!level || !takes(Shortcut::kPlainPointwise) || Detours(ks).any() || current_tracer()) {
    return nullptr;
  }
  const Rules& rules = Operator::of(op).rules;
  const bool straight = rules.pointwise && !rules.intercept && rules.faulty == Faulty::kNever &&
                        !is_accumulating() && !level->is_empty() &&
                        !level->view_copies.has_borrowed() &&
                        !(rules.deferring_rule && deferral_at(*frame) == Deferral::kAll);
  return straight ? level : nullptr;
}

// Is shown each argument in turn.
class Survey {
 public:
  explicit Survey(const VmapLevel& level) : level_(level) {}

  void add(const at::Scalar&) {}
  void add(const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor, level_);
    if (!wrapper) {
      fits_ &= tensor.defined() && tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return;
    }
    const Tensor& value = wrapper->value();
    first_ = first_ ? first_ : &value;
    // Examples with no dimensions would promote differently once they are vectors.
    const bool alike = value.dim() == first_->dim() &&
                       (value.dim() > 1 ||
                        (value.dtype() == first_->dtype() && value.device() == first_->device()));
    fits_ &= alike && wrapper->batched() && level_.is_open(wrapper->subset) &&
             !VmapLevel::records(tensor) && VmapLevel::rules_accept(tensor);
    drawn_ |= wrapper->drawn;
    unobserved_ &= is_unobserved(wrapper->value());
  }

  bool fits() const { return fits_ && first_; }
  bool drawn() const { return drawn_; }
  bool unobserved() const { return unobserved_; }

 private:
  const VmapLevel& level_;
  const Tensor* first_ = nullptr;
  bool fits_ = true, unobserved_ = true, drawn_ = false;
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
  explicit Kernel(const OperatorHandle& op) : op_(op.typed<Tensor(const Args&...)>()) {}

  static bool suits(const c10::FunctionSchema& schema) {
    const c10::TypePtr types[] = {c10::getTypePtrCopy<Args>()...};
    return std::ranges::equal(schema.arguments(), types, [](const auto& given, const auto& type) {
      return *given.real_type() == *type;
    });
  }

  Tensor operator()(DispatchKeySet ks, const Args&... args) {
    Frame* frame = current_frame();
    if (VmapLevel* level = level_with_nothing_to_add(op_, ks, frame)) {
      Survey survey(*level);
      (survey.add(args), ...);
      if (survey.fits()) {
        Tensor result = level->noting_errors([&] {
          const bool unobserved = survey.unobserved() && is_unobserved(*frame);
          Descend below(*frame);
          below.exclude(unobserved ? kTorchAutograd : DispatchKeySet());
          return op_.call(physical(args)...);
        });
        result = wrap_fresh(frame->level, std::move(result), /*batched=*/true);
        auto& wrapper = static_cast<Wrapper&>(*result.unsafeGetTensorImpl());
        wrapper.subset = level->open_subset();
        wrapper.drawn = survey.drawn();
        level->count_operator(wrapper.subset);
        return result;
      }
    }
    return front_.call<Tensor, const Args&...>(op_, ks, args...);
  }

 private:
  const c10::TypedOperatorHandle<Tensor(const Args&...)> op_;
  const c10::KernelFunction front_ = c10::KernelFunction::makeFromBoxedFunction<&front_kernel>();
};

bool returns_one_new_tensor(const c10::FunctionSchema& schema) {
  const auto& returns = schema.returns();
  return returns.size() == 1 && returns[0].type()->kind() == c10::TensorType::Kind &&
         !schema.hasAnyAliasInfo();
}

template <class... Kernels>
void install_one_of(const OperatorHandle& op) {
  const auto install = [&]<class Chosen>() {
    if (Chosen::suits(op.schema())) {
      keys::install(
          keys::kFront, op,
          c10::KernelFunction::makeFromUnboxedFunctor<false, Chosen>(std::make_unique<Chosen>(op)));
    }
  };
  (install.template operator()<Kernels>(), ...);
}

}  // namespace

void install_plain_pointwise() {
  using at::Scalar;
  for (const OperatorHandle& op : aten_operators()) {
    if (op.hasTag(at::Tag::pointwise) && returns_one_new_tensor(op.schema())) {
      install_one_of<Kernel<Tensor>, Kernel<Tensor, Tensor>, Kernel<Tensor, Scalar>,
                     Kernel<Tensor, Tensor, Scalar>, Kernel<Tensor, Tensor, Tensor, Scalar>>(op);
    }
  }
}

}  // namespace torchext
