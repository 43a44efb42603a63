#include "transforms/autograd/linear.h"

#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

namespace torchext {
namespace {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// ...,K -> N,K
Tensor as_rows(const Tensor& x) {
  const auto sizes = x.sym_sizes();
  return x.dim() == 2 ? x
                      : x.reshape_symint(
                            {c10::multiply_integers(sizes.slice(0, x.dim() - 1)), sizes.back()});
}

// One example often has a single row, and a copy is several times as fast as a reduction.
Tensor sum_of(const Tensor& rows) {
  return rows.sym_size(0).maybe_as_int() == 1 ? rows.squeeze(0).clone(at::MemoryFormat::Contiguous)
                                              : rows.sum(0);
}

// Of the class of torch's own formulas, which autocast leaves in their forward's dtypes.
struct LinearBackward : torch::autograd::TraceableFunction {
  using TraceableFunction::TraceableFunction;

  std::string name() const override { return "LinearBackward"; }

  variable_list apply(variable_list&& grads) override {
    std::lock_guard lock(mutex_);
    const Tensor x = input.unpack(), w = weight.unpack(), &grad = grads[0];
    variable_list results(3);
    if (!grad.defined()) {
      return results;
    }
    if (task_should_compute_output(0)) {
      results[0] = at::linear(grad, w.t());
    }
    if (task_should_compute_output({{1, 3}})) {
      const Tensor rows = as_rows(grad);
      results[1] = task_should_compute_output(1) ? rows.t().mm(as_rows(x)) : Tensor();
      results[2] = task_should_compute_output(2) ? sum_of(rows) : Tensor();
    }
    return results;
  }

  void release_variables() override {
    std::lock_guard lock(mutex_);
    input.reset_data();
    weight.reset_data();
  }

  SavedVariable input, weight;
};

// Undefined for a missing bias.
std::array<Tensor, 3> tensors_of(Values arguments) {
  return {arguments[0].toTensor(), arguments[1].toTensor(),
          arguments[2].isTensor() ? arguments[2].toTensor() : Tensor()};
}

}  // namespace

bool is_usual_linear(Values arguments) {
  const auto [x, w, b] = tensors_of(arguments);
  const auto is_usual = [&w = w](const Tensor& t) {
    return t.layout() == at::kStrided && !t.is_nested() && !t._is_zerotensor() &&
           t.dtype() == w.dtype();
  };
  const auto is_unusual = [&](const Tensor& t) {
    if (!is_usual(t)) {
      return true;
    }
    const Tensor tangent = has_tangent(t) ? t._fw_grad(/*level=*/0) : Tensor();
    return tangent.defined() && (!is_usual(tangent) || tangent.requires_grad());
  };
  return x.defined() && w.defined() && w.is_floating_point() &&
         !any_tensor(arguments, is_unusual) && x.dim() >= 1 && w.dim() == 2 &&
         (!b.defined() || b.sym_sizes() == w.sym_sizes().slice(0, 1));
}

void linear_with_history(const Step& step) {
  const auto [x, w, b] = tensors_of(step.arguments());
  const auto node = make_node<LinearBackward>(torch::autograd::collect_next_edges(x, w, b));
  if (w.requires_grad()) {
    node->input = SavedVariable(x, /*is_output=*/false);
  }
  if (x.requires_grad()) {
    node->weight = SavedVariable(w, /*is_output=*/false);
  }
  step.level.back(step);
  torch::autograd::set_history(step.stack.back().toTensor(), node);
}

void linear_with_tangent(const Step& step) {
  // The back takes this level off its arguments, tangents and all.
  const auto below = [&](const Tensor& x, const Tensor& w, const Tensor& b) {
    Stack call{x, w, b.defined() ? IValue(b) : IValue()};
    step.level.back(Step(step.op, call, step.frame));
    return std::move(call[0]).toTensor();
  };
  const auto tangent_of = [](const Tensor& t) {
    return t.defined() ? t._fw_grad(/*level=*/0) : Tensor();
  };
  const auto [x, w, b] = tensors_of(step.arguments());
  const Tensor dx = tangent_of(x), dw = tangent_of(w), db = tangent_of(b);
  step.level.back(step);
  const Tensor& y = step.stack.back().toTensor();

  Tensor dy;
  if (dx.defined() && dw.defined()) {
    dy = below(dx, w, db).add(below(x, dw, {}));
  } else if (dx.defined() || dw.defined()) {
    dy = dx.defined() ? below(dx, w, db) : below(x, dw, db);
  } else {
    dy = db.expand_symint(y.sym_sizes()).clone(at::MemoryFormat::Contiguous);
  }
  y._set_fw_grad(dy, /*level=*/0, /*is_inplace_op=*/false);
}

}  // namespace torchext
