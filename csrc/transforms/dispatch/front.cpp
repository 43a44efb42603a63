#include "transforms/dispatch/front.h"

#include "transforms/autograd/adapted_hooks.h"
#include "transforms/autograd/captures.h"
#include "transforms/autograd/derivative_level.h"
#include "transforms/autograd/kernels.h"
#include "transforms/autograd/lazy_zeros.h"
#include "transforms/vmap/alone.h"
#include "transforms/vmap/narrowing.h"

namespace torchext {
namespace {

// Autocast sits below the front, but must see `linear` before it is taken apart. So the front sends
// the call to the autocast keys alone, and knows it by this scope when it comes back.
class AutocastTurn : public VisitScope<AutocastTurn> {
 public:
  // Returns false if this call is the one that is coming back.
  static bool give(const OperatorHandle& op, DispatchKeySet ks, Stack& stack) {
    if (AutocastTurn* turn = current(); turn && turn->awaited_ == op) {
      turn->awaited_.reset();
      return false;
    }
    AutocastTurn turn;
    turn.awaited_ = op;
    op.redispatchBoxed(ks & c10::autocast_dispatch_keyset, &stack);
    return true;
  }

 private:
  std::optional<OperatorHandle> awaited_;
};

void drop_ended_levels(Values arguments, Frame* frame) {
  const auto has_ended = [&](const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor);
    return wrapper && !(frame && frame->find(*wrapper->level()));
  };
  for (IValue& argument : arguments) {
    if (any_tensor(argument, has_ended)) {
      edit_tensors(argument, [&](Tensor& tensor) { torchext::drop_ended_levels(tensor, frame); });
    }
  }
}

// See Note [Adopted tensors].
void replace_adopted(const OperatorHandle& op, const Schema& schema, Stack& stack, Frame* frame) {
  edit_tensors(last(stack, schema.arity), [&](Tensor& tensor) {
    const bool replaced = DerivativeLevel::replace_if_adopted(tensor, frame);
    TORCHEXT_REFUSE_UNLESS(
        *frame->level, !replaced || !schema.reshapes_in_place, frame->level->name, ": ",
        name_of(op),
        " cannot reshape a tensor from outside the function once a differentiated value "
        "has been written into it. Use the out-of-place operator.");
  });
}

// Computes the operator another way if any level would use a formula that torch gets wrong.
bool avoid_faulty_derivative(const OperatorHandle& op, const Rules& rules, Stack& stack) {
  if (C10_LIKELY(rules.faulty != Faulty::kAll && rules.faulty != Faulty::kForward)) {
    return false;
  }
  const Values arguments = arguments_of(op, stack);
  const bool met = rules.faulty == Faulty::kAll ? is_differentiated(arguments)
                                                : any_layer_of_any(arguments, has_tangent);
  return met && rules.differentiable_form(op, stack);
}

void route(const OperatorHandle& op, DispatchKeySet ks, Stack* stack) {
  if (C10_UNLIKELY(ks.has(DispatchKey::FuncTorchGradWrapper))) {
    // A pullback of torch.func's has left these, and they may hide ours. That key takes them off.
    return op.redispatchBoxed(DispatchKeySet(DispatchKey::FuncTorchGradWrapper), stack);
  }
  const Operator& known = Operator::of(op);
  if (C10_UNLIKELY(known.rules.intercept) && known.rules.intercept(op, *stack)) {
    return;
  }
  Frame* frame = current_frame();
  drop_ended_levels(last(*stack, known.schema.arity), frame);
  ExampleAlone::watch(op, known.schema, last(*stack, known.schema.arity));
  if (!frame) {
    // The backward pass of a level that has ended comes here, and may be differentiated too.
    if (!avoid_faulty_derivative(op, known.rules, *stack)) {
      Descend below_all;
      op.callBoxed(stack);
    }
    return;
  }

  if (C10_UNLIKELY(Adopted::any())) {
    replace_adopted(op, known.schema, *stack, frame);
  }
  const Detours detours(ks);
  if ((detours.from_autograd && AutogradCall::current()->resume(op, *stack)) ||
      (detours.autocast && AutocastTurn::give(op, ks, *stack)) ||
      (detours.lazy_zeros && skip_lazy_zeros(op, *stack))) {
    return;
  }
  std::optional<AdaptedHooks> hooks;
  if (detours.saved_tensor_hooks) {
    hooks.emplace(*frame);
  }
  const Step step(op, known, *stack, *frame);
  if (avoid_faulty_derivative(op, known.rules, *stack) ||
      (has_subsets(frame) && narrow_arguments(step))) {
    return;
  }
  frame->level->front(step, ks);
}

}  // namespace

Detours::Detours(DispatchKeySet ks)
    : from_autograd(!ks.has(DispatchKey::AutogradFunctionality) && AutogradCall::current()),
      autocast(ks.has_any(c10::autocast_dispatch_keyset)),
      lazy_zeros(ks.has(DispatchKey::ZeroTensor) && takes(Shortcut::kLazyZeros)),
      saved_tensor_hooks(AdaptedHooks::are_needed()) {}

void front_kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack) {
  if (C10_UNLIKELY(OperatorWatch::innermost())) {
    return OperatorWatch::watch(op, Operator::of(op).schema, *stack, [&] { route(op, ks, stack); });
  }
  route(op, ks, stack);
}

}  // namespace torchext
