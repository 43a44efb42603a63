#include "transforms/subscript.h"

#include "core/operators.h"
#include "transforms/host.h"
#include "transforms/view_copies.h"
#include "transforms/wrapper.h"

namespace torchext {
namespace {

struct Gathered {
  Tensor source, index, rows;
  int64_t dim;
};

struct Subscript {
  // Read by `item`, and waiting for its `select`.
  Tensor index;
  SubscriptSite site;
  // In an assignment, torch writes into gathered rows, which must then be put back.
  std::vector<Gathered> gathered;
};

Subscript& subscript() {
  thread_local Subscript state;
  return state;
}

c10::List<std::optional<Tensor>> indices_at(int64_t dim, const Tensor& index) {
  c10::List<std::optional<Tensor>> indices;
  indices.resize(dim);
  indices.push_back(index);
  return indices;
}

bool examples_agree(const Tensor& index) {
  if (any_layer(index, [](const Tensor& t) { return Wrapper::of(t) && Wrapper::of(t)->drawn; })) {
    return false;  // Not by chance.
  }
  Descend below_all;
  const Tensor values = innermost(index);
  return values.sym_numel() > 0 && !values.is_meta() &&
         !values.key_set().has(DispatchKey::Python) && values.min().equal(values.max());
}

void gather(Stack& stack, Subscript state) {
  const Values arguments = last(stack, 3);
  const Tensor source = arguments[0].toTensor();
  const int64_t dim = arguments[1].toInt();
  const Tensor index = state.index.to(at::kLong);
  const Tensor rows = source.index(indices_at(dim, index));
  if (state.site.store) {
    state.index.reset();
    state.gathered.push_back({source, index, rows, dim});
    subscript() = std::move(state);
    thread_state().index_deferred = true;
  } else {
    for_each_layer(index, [&](const Tensor& layer) {
      if (is_batched(layer)) {
        const Wrapper& wrapper = *Wrapper::of(layer);
        note_view_copy(*wrapper.level(), rows, source, wrapper.value());
      }
    });
  }
  torch::jit::drop(stack, 3);
  stack.emplace_back(rows);
}

}  // namespace

bool defer_index(const OperatorHandle& op, Stack& stack, Frame* frame) {
  Tensor index = stack.back().toTensor();
  drop_ended_levels(index, frame);
  if (index.dim() != 0 || !at::isIntegralType(index.scalar_type(), /*includeBool=*/false) ||
      index.scalar_type() == at::kByte || !any_layer(index, is_batched)) {
    return false;
  }
  const std::optional<SubscriptSite> site = host().running_subscript();
  if (!site || examples_agree(index)) {
    return false;
  }
  if (!thread_state().index_deferred) {
    subscript() = {};
  }
  subscript().index = std::move(index);
  subscript().site = *site;
  thread_state().index_deferred = true;
  stack.back() = at::Scalar(int64_t{0});
  return true;
}

bool resume_subscript(const OperatorHandle& op, const Operator& facts, Stack& stack) {
  static const OperatorHandle select = find_operator("select.int");
  const bool waits_for_select = subscript().index.defined();
  if (!waits_for_select && facts.targets.empty()) {
    return false;
  }
  Subscript state = std::exchange(subscript(), {});
  thread_state().index_deferred = false;
  if (waits_for_select && op == select && host().running_subscript() == state.site) {
    gather(stack, std::move(state));
    return true;
  }
  // Otherwise the subscript has raised, and this is some later operator.
  const auto is_gathered = [&](const Tensor& target) {
    return innermost(target).is_alias_of(innermost(state.gathered.back().rows));
  };
  if (waits_for_select || !any_tensor(last(stack, facts.arity)[facts.targets[0]], is_gathered)) {
    return false;
  }
  op.callBoxed(&stack);
  for (auto step = state.gathered.rbegin(); step != state.gathered.rend(); ++step) {
    step->source.index_put_(indices_at(step->dim, step->index), step->rows);
  }
  return true;
}

}  // namespace torchext
