#include "transforms/vmap/pieces.h"

#include <ATen/ops/cat.h>

#include <numeric>

#include "transforms/vmap/loop.h"

namespace torchext {
namespace {

// The same call, for some of the examples. The level knows nothing of it.
class Piece final : public Call {
 public:
  Piece(const Step& step, Call& whole, const SymInt& size)
      : Call(step.op, step.schema, step.stack, step.level, size, whole.randomness),
        step_(step),
        whole_(whole) {}

  void loop() override { Loop(step_, *this).run(); }
  void decompose(const Decomposition&) override { give_up(); }
  bool require_agreement(const Tensor&, const char*) const override { give_up(); }
  void stands_in_for_view(const Tensor&, const Tensor&) const override { give_up(); }
  void decides_check(const Tensor&, bool) const override { give_up(); }

 private:
  void split_into_examples(const std::string&) const override { give_up(); }
  [[noreturn]] void give_up() const { whole_.separate("has a batch too large for its kernel"); }

  const Step& step_;
  Call& whole_;
};

SymInt examples_that_fit(const Step& step, Call& call) {
  const int64_t shrunk = shrunk_limit.load(std::memory_order_relaxed);
  SymInt count = call.batch_size;
  if (shrunk || any_tensor(step.arguments(), std::mem_fn(&Tensor::is_cuda))) {
    for (const auto& [each, most] : step.rules.limit(call)) {
      if (each * count > (shrunk ? shrunk : most)) {
        count = (SymInt(shrunk ? shrunk : most) / each).max(1);
      }
    }
  }
  return count;
}

// Keeps the order of the dimensions in memory, on which a later `view` may count.
Tensor join_pieces(std::vector<Tensor> parts) {
  at::DimVector order(parts[0].dim()), back(order.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin() + 1, order.end(), [&](int64_t a, int64_t b) {
    return parts[0].sym_stride(a) > parts[0].sym_stride(b);
  });
  Shape shape;
  for (size_t i = 0; i < order.size(); ++i) {
    back[order[i]] = i;
    shape.push_back(i ? parts[0].sym_size(order[i]) : 0);
  }
  // As rows, or `cat` would choose a layout of its own.
  for (Tensor& part : parts) {
    shape[0] += part.sym_size(0);
    part = part.permute(order).unsqueeze(-1).flatten(1);
  }
  return at::cat(parts).view_symint(shape).permute(back);
}

}  // namespace

bool run_in_pieces(const Step& step, Call& call) {
  const SymInt fitting = examples_that_fit(step, call);
  if (fitting >= call.batch_size) {
    return false;
  }
  const SymInt count = fitting.guard_int(__FILE__, __LINE__);
  const int64_t pieces = ((call.batch_size + count - 1) / count).guard_int(__FILE__, __LINE__);
  std::vector<Stack> stacks(pieces, Stack(step.arguments().begin(), step.arguments().end()));
  for (size_t i = 0; i < call.arity(); ++i) {
    if (const Operand operand = call.operand(i); operand.batched) {
      // One `split` has one backward, where a slice for each piece would fill a whole batch.
      const std::vector<Tensor> parts = operand.value.split_symint(count);
      for (int64_t p = 0; p < pieces; ++p) {
        stacks[p][i] = wrap(step.frame.level, parts[p], /*batched=*/true);
      }
    }
  }
  for (int64_t p = 0; p < pieces; ++p) {
    const SymInt size = count.min(call.batch_size - count * p);
    const Step of_piece(step.op, stacks[p], step.frame);
    Piece piece(of_piece, call, size);
    step.rules.rule(piece);
    for (size_t r = 0; r < stacks[p].size(); ++r) {
      piece.is_shared(r) ? call.share_result(r) : void();
    }
  }
  Stack results = stacks[0];
  for (size_t r = 0; r < results.size(); ++r) {
    if (results[r].isTensor() && results[r].toTensor().defined() && !call.is_shared(r)) {
      std::vector<Tensor> parts;
      for (Stack& stack : stacks) {
        parts.push_back(std::move(stack[r]).toTensor());
        if (parts.back().sym_sizes().slice(1) != parts[0].sym_sizes().slice(1)) {
          call.separate("has a batch too large for its kernel, and results that differ in shape");
        }
      }
      results[r] = join_pieces(std::move(parts));
    }
  }
  call.returns_all(std::move(results));
  return true;
}

}  // namespace torchext
