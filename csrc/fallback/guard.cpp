#include "fallback/guard.h"

#include <torch/csrc/autograd/functions/utils.h>

#include "core/arguments.h"
#include "core/call_site.h"
#include "core/compat.h"

namespace torchext::fallback {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::variable_list;
namespace autograd = torch::autograd::impl;

// One forward call, to be reported once in each backward pass that crosses it.
struct Report {
  void issue(bool raises, const char* what, const char* consequence) const {
    const std::string message = c10::str(
        op, ", called at ", site.str(), ": ", what,
        ", but an autograd kernel was not registered for it, so ", consequence,
        ". Give it a derivative with torch.library.register_autograd, or declare that it has none "
        "with torchext.autograd_fallback.mark_non_differentiable.");
    TORCH_CHECK(!raises, message);
    warn_at(message, site);
  }

  const std::string op;
  const CallSite site;
  std::atomic<int> last_pass{-1};
};

// Passes the gradient on to whatever history the kernel left. Its other edges carry nothing: they
// make it run whenever an input's gradient is wanted.
struct MissingDerivative : torch::autograd::Node {
  MissingDerivative(edge_list edges, std::shared_ptr<Report> report, bool raises)
      : Node(std::move(edges)), report(std::move(report)), raises(raises) {}

  std::string name() const override { return "MissingDerivative"; }

  variable_list apply(variable_list&& grads) override {
    const int pass = torch::autograd::get_current_graph_task_id();
    if (report->last_pass.exchange(pass) != pass || raises) {
      report->issue(raises, "backward went through this operator",
                    "the gradient may be missing or wrong");
    }
    variable_list onward(num_outputs());
    if (next_edge(0).is_valid()) {
      onward[0] = std::move(grads[0]);
    }
    return onward;
  }

  const std::shared_ptr<Report> report;
  const bool raises;
};

int64_t version_of(const Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

class Guard {
 public:
  Guard(const OperatorHandle& op, Stack& stack, std::optional<Mode> mode, bool recording)
      : op_(op), stack_(stack), mode_(mode) {
    const Values arguments = arguments_of(op, stack);
    for (size_t i = 0; i < arguments.size(); ++i) {
      for_each_tensor(arguments[i], [&](const Tensor& tensor) {
        inputs_.push_back(tensor);
        if (recording && tensor.requires_grad() && c10::GradMode::is_enabled()) {
          edges_.push_back(autograd::gradient_edge(tensor));
        }
        has_tangents_ = has_tangents_ || (recording && has_tangent(tensor));
        if (is_written(op.schema().arguments()[i])) {
          written_.emplace_back(tensor, version_of(tensor));
        }
      });
    }
  }

  void after_kernel() {
    const bool loses_tangent = has_tangents_ && drops_a_tangent();
    if (!edges_.empty() || loses_tangent) {
      report_.reset(new Report{op_.operator_name().name, find_call_site()});
    }
    const Values results = results_of(op_, stack_);
    for (const auto& [tensor, _] : written_) {
      const bool returned = any_tensor(results, [&](const Tensor& t) { return t.is_same(tensor); });
      finish_written(tensor, !edges_.empty() && (returned || mode_ == Mode::kError));
    }
    if (!edges_.empty()) {
      edit_tensors(results, [&](Tensor& result) { mark_result(result); });
    }
    if (loses_tangent) {
      report_->issue(mode_ != Mode::kWarn, "a forward-mode tangent reached this operator",
                     "the tangent is dropped");
    }
  }

 private:
  bool is_written_tensor(const Tensor& tensor) const {
    return std::ranges::any_of(written_, [&](const auto& w) { return w.first.is_same(tensor); });
  }

  bool drops_a_tangent() {
    // A write that autograd did not see leaves the old tangent, or none, beside the new value.
    const auto unseen = [](const auto& w) {
      return is_differentiable(w.first) && version_of(w.first) == w.second;
    };
    return std::ranges::any_of(written_, unseen) ||
           any_tensor(results_of(op_, stack_),
                      [](const Tensor& t) { return is_differentiable(t) && !has_tangent(t); });
  }

  // A node to go between `tensor` and its history so far.
  Edge report_edge(const Tensor& tensor) {
    edge_list edges{tensor.requires_grad() ? autograd::gradient_edge(tensor) : Edge()};
    edges.insert(edges.end(), edges_.begin(), edges_.end());
    const bool raises = mode_ ? mode_ == Mode::kError : !tensor.requires_grad();
    const NodePtr node = make_node<MissingDerivative>(std::move(edges), report_, raises);
    return {node, node->add_input_metadata(tensor)};
  }

  void finish_written(const Tensor& tensor, bool reports) {
    const Tensor base = tensor.is_view() ? Tensor(tensor._base()) : tensor;
    if (reports && !base.is_leaf()) {
      // On the base, so that its views, which rebuild their history after a write, all have it.
      autograd::rebase_history(base, report_edge(base));
    }
    if (!tensor.is_inference()) {
      autograd::bump_version(tensor);
    }
    if (reports && base.is_leaf() && tensor.requires_grad() && !tensor.is_leaf()) {
      autograd::set_gradient_edge(tensor, report_edge(tensor));
    }
  }

  // The result may be an input or a tensor that the kernel keeps, so it is replaced, not changed.
  void mark_result(Tensor& result) {
    const bool written = is_written_tensor(result);
    if (!is_differentiable(result) || (written && !(result.requires_grad() && result.is_leaf()))) {
      return;
    }
    const Tensor base = result.is_view() ? Tensor(result._base()) : result;
    const auto shares_base = [&](const Tensor& input) {
      return input.is_same(base) || (input.is_view() && input._base().is_same(base));
    };
    Edge edge = report_edge(result);
    const Tensor tangent = result._fw_grad(/*level=*/0);
    if (result.requires_grad() && std::ranges::any_of(inputs_, shares_base)) {
      result = result.alias();
    } else {
      result = result.tensor_data();
      if (tangent.defined()) {
        result._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
      }
    }
    autograd::set_gradient_edge(result, std::move(edge));
  }

  const OperatorHandle& op_;
  Stack& stack_;
  const std::optional<Mode> mode_;
  std::vector<Tensor> inputs_;
  std::vector<std::pair<Tensor, int64_t>> written_;
  edge_list edges_;
  bool has_tangents_ = false;
  std::shared_ptr<Report> report_;
};

}  // namespace

void guard(const OperatorHandle& op, Stack& stack, std::optional<Mode> mode, bool recording,
           c10::function_ref<void()> run) {
  Guard call(op, stack, mode, recording);
  run();
  call.after_kernel();
}

}  // namespace torchext::fallback
