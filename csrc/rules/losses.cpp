// A loss is computed with no reduction, and then reduced within each example.
#include <ATen/core/Reduction.h>

#include "rules/support.h"

namespace torchext::rules {
namespace {

// Returns the reduction that was asked for.
int64_t turn_off_reduction(Call& call) {
  return std::exchange(call[call.find("reduction")], at::Reduction::None).toInt();
}

void elementwise(Call& call) {
  const int64_t reduction = turn_off_reduction(call);
  broadcast_operands(call);
  call.run();
  if (reduction != at::Reduction::None) {
    const Tensor terms = flatten_examples(call.result());
    call.result() = reduction == at::Reduction::Mean ? terms.mean(1) : terms.sum(1);
  }
}

void elementwise_backward(Call& call) {
  if (turn_off_reduction(call) == at::Reduction::Mean) {
    const SymInt count = c10::multiply_integers(call.operand(1).shape());
    broadcast_operands(call);
    call.run();
    call.result() = call.result().div(count);
    return;
  }
  broadcast_operands(call);
  call.run();
}

// The scores and targets of `nll_loss` or `nll_loss2d`, with the batch folded into N.
struct Classified {
  Classified(Call& call, size_t first)
      : has_rows(call.operand(first).rank() > 1),
        scores(call.batched(first)),
        targets(call.batched(first + 1)),
        weight(call.operand(first + 2)),
        ignored(call[first + 4].toSymInt()) {
    check_rank(call, first, 1, 4);
    check_rank(call, first + 1, has_rows ? scores.dim() - 2 : 0,
               std::max<int64_t>(scores.dim() - 2, 1));
    if (!has_rows) {
      scores = scores.unsqueeze(1);
      targets = targets.reshape_symint({call.batch_size, 1});
    }
    TORCH_CHECK(scores.sym_size(1) == targets.sym_size(1), "nll_loss: ", scores.sym_size(1),
                " rows of scores do not match ", targets.sym_size(1), " targets");
    TORCH_CHECK(
        !weight.defined() || (weight.rank() == 1 && weight.shape()[0] == scores.sym_size(2)),
        "nll_loss: `weight` must have one element for each class");
    call[first] = merge_into(scores, 0);
    call[first + 1] = merge_into(targets, 0);
    call[first + 2] = IValue();
  }

  // The weight of each target, and zero for an ignored one.
  Tensor weights(const Call& call) const {
    const Tensor counts = targets.ne(ignored);
    if (!weight.defined()) {
      return counts.to(scores.scalar_type());
    }
    const Tensor classes = targets.mul(counts).to(at::kLong).flatten(1);
    return call.batched(weight).gather(1, classes).view_as(targets).masked_fill(~counts, 0);
  }

  const bool has_rows;
  Tensor scores, targets;
  const Operand weight;
  const SymInt ignored;
};

void nll(Call& call) {
  const Classified batch(call, 0);
  const int64_t reduction = turn_off_reduction(call);
  call.run();
  const Tensor weights = batch.weights(call);
  Tensor loss = split_out(call.result(), 0, call.batch_size);
  loss = batch.weight.defined() ? loss.mul(weights) : loss;
  if (reduction == at::Reduction::None && batch.has_rows) {
    return call.returns(loss, loss.new_zeros_symint({call.batch_size}));
  }
  const auto rows = dims_between(1, loss.dim());
  const Tensor total_weight = weights.sum(rows);
  loss = loss.sum(rows);
  if (reduction == at::Reduction::Mean) {
    loss = loss.div(total_weight);
  }
  call.returns(loss, total_weight);
}

void nll_backward(Call& call) {
  Tensor grad = call.batched(0);
  const Tensor total_weight = call.batched(6);
  const Classified batch(call, 1);
  if (turn_off_reduction(call) == at::Reduction::Mean) {
    grad = grad.div(pad_rank(total_weight, grad.dim() - 1));
  }
  grad = pad_rank(grad, batch.targets.dim() - 1).expand_as(batch.targets);
  call[0] = merge_into(batch.weight.defined() ? grad.mul(batch.weights(call)) : grad, 0);
  call[6] = total_weight.new_zeros({});
  call.run();
  if (batch.has_rows) {
    call.result() = split_out(call.result(), 0, call.batch_size);
  }
}

const RegisterRules loss_rules({
    {{"mse_loss", "huber_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy",
      "binary_cross_entropy_with_logits"},
     elementwise},
    {{"mse_loss_backward", "huber_loss_backward", "smooth_l1_loss_backward",
      "soft_margin_loss_backward", "binary_cross_entropy_backward"},
     elementwise_backward},
    {{"nll_loss_forward", "nll_loss2d_forward"}, nll},
    {{"nll_loss_backward", "nll_loss2d_backward"}, nll_backward},
});

}  // namespace
}  // namespace torchext::rules
