#include "transforms/vmap/alone.h"

#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "core/carried.h"
#include "core/keys.h"
#include "transforms/autograd/transparent_level.h"

namespace torchext {
namespace {

const Carried<ExampleAlone*> innermost_alone("torchext.alone");

// In the whole process. It spares every other operator the lookup.
std::atomic<int> running_count{0};

void bring_to_front(const OperatorHandle& op, DispatchKeySet ks, Stack* stack) {
  const c10::impl::IncludeDispatchKeyGuard front(keys::kFront);
  ks = ks.add(keys::kFront) - c10::impl::tls_local_dispatch_key_set().excluded_;
  op.redispatchBoxed(ks & DispatchKeySet(DispatchKeySet::FULL_AFTER, keys::kAlone), stack);
}

}  // namespace

void ExampleAlone::install(const std::vector<std::string>& names) {
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    const bool is_watched = op && (op->hasTag(at::Tag::nondeterministic_seeded) ||
                                   std::ranges::count(names, name_of(*op)));
    if (is_watched && !op->hasKernelForDispatchKey(keys::kAlone)) {
      keys::install(keys::kAlone, *op,
                    c10::KernelFunction::makeFromBoxedFunction<&bring_to_front>());
    }
  }
}

void ExampleAlone::run(bool may_draw, Seeds* seeds, c10::function_ref<void()> body) {
  if (seeds) {
    seeds->rewind();
  }
  ExampleAlone alone;
  const auto outer = innermost_alone.exchange(&alone);
  alone.may_draw_ = may_draw;
  alone.seeds_ = seeds;
  alone.outer_ = outer.value_or(nullptr);
  ++running_count;
  {
    const auto leave = c10::make_scope_exit([&] {
      --running_count;
      innermost_alone.set(outer);
      for (auto& [leaf, old] : alone.old_grads_) {
        std::swap(leaf.mutable_grad(), old);
      }
    });
    const c10::impl::IncludeDispatchKeyGuard watched(keys::kAlone);
    body();
    TORCH_CHECK(alone.refusal_.empty(), alone.refusal_, kCaught);
  }
  for (auto& [leaf, own] : alone.old_grads_) {
    if (own.defined()) {
      leaf.mutable_grad() = leaf.grad().defined() ? leaf.grad() + own : own;
    }
  }
}

bool ExampleAlone::is_any_running() {
  return running_count > 0;
}

void ExampleAlone::watch(const OperatorHandle& op, const Schema& schema, Values arguments) {
  ExampleAlone* const* carried =
      running_count && (schema.random || is_accumulating()) ? innermost_alone.get() : nullptr;
  for (ExampleAlone* alone = carried ? *carried : nullptr; alone; alone = alone->outer_) {
    const bool is_draw = alone->frame_ == current_frame() && schema.random && draws(op, arguments);
    if (is_draw && !alone->may_draw_) {
      alone->refusal_ = refusal_to_draw(name_of(op));
      TORCH_CHECK(false, alone->refusal_);
    }
    if (alone->seeds_ && schema.random) {
      alone->seeds_->remember(generator_of(arguments));
    }
    if (is_accumulating()) {
      alone->set_old_grad_aside(arguments);
    }
  }
}

void ExampleAlone::set_old_grad_aside(Values arguments) {
  const auto node = torch::autograd::get_current_node();
  Tensor leaf = static_cast<torch::autograd::AccumulateGrad&>(*node).variable;
  const Wrapper* owner = Wrapper::of(leaf);
  size_t place = 0;
  {
    std::lock_guard lock(mutex_);
    const auto known = [&](const auto& entry) { return entry.first.is_same(leaf); };
    // A wrapper of a level above is no outside leaf.
    if ((owner && !(frame_ && frame_->find(*owner->level()))) ||
        std::ranges::any_of(old_grads_, known)) {
      return;
    }
    place = old_grads_.size();
    old_grads_.emplace_back(leaf, Tensor());
  }
  const Tensor in_call = leaf.grad();
  if (!in_call.defined()) {
    return;
  }
  FrameScope own_frame(share(frame_));
  // The levels below see this call, and set aside what is theirs first.
  Tensor zeros = at::zeros_like(in_call);
  edit_tensors(arguments, [&](Tensor& t) { t = t.is_same(in_call) ? zeros : t; });
  std::lock_guard lock(mutex_);
  old_grads_[place].second = std::exchange(leaf.mutable_grad(), zeros);
}

}  // namespace torchext
