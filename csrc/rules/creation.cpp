// Operators that make a tensor: copies, joins, factories and random numbers.
#include <ATen/ops/_new_zeros_with_same_feature_meta.h>

#include "rules/support.h"

namespace torchext::rules {
namespace {

// The result is laid out as `memory_format` says. Channels-last is an order of the example's
// dimensions, so it is contiguous once they are put in that order.
void in_memory_format(Call& call) {
  const int position = call.find("memory_format");
  const auto format = call[position].toOptional<at::MemoryFormat>();
  const Tensor self = call.batched(0);
  if (format != at::MemoryFormat::ChannelsLast && format != at::MemoryFormat::ChannelsLast3d) {
    call[0] = self;
    return call.run();
  }
  const int64_t rank = format == at::MemoryFormat::ChannelsLast ? 4 : 5;
  check_rank(call, 0, rank, rank);
  call[0] = self.movedim(2, -1);
  call[position] = at::MemoryFormat::Contiguous;
  call.run();
  call.result() = call.result().movedim(-1, 2);
}

void with_size(Call& call) {
  const int size = call.find("size");
  call[size] = SymIntArrayRef(call.batch_of(call.shape(size)));
  call.run();
}

void resize(Call& call) {
  const Operand self = call.operand(0);
  const Shape shape = call[1].isTensor() ? Shape(call.operand(1).shape()) : call.shape(1);
  if (self.shape() == SymIntArrayRef(shape)) {
    return call.returns(self.value);
  }
  if (c10::multiply_integers(self.shape()) != 0 || !call[2].isNone()) {
    call.separate("resizes a tensor that holds data");
  }
  call.returns(self.value.resize__symint(call.batch_of(shape)));
}

// Forward mode's zeros: laid out like `other`, behind the first `count` dimensions of `self`.
void zeros_for_tangent(Call& call) {
  const Operand self = call.operand(0), other = call.operand(1);
  const int64_t count = call[2].toInt();
  if (!other.batched) {
    return call.returns(at::_new_zeros_with_same_feature_meta(self.value, other.value, count + 1));
  }
  const Tensor leading = self.batched ? self.value.movedim(0, -1) : self.value;
  call.returns(
      at::_new_zeros_with_same_feature_meta(leading, other.value, count).movedim(count, 0));
}

// `cat`, or `stack` with one `extra` dimension.
void join(Call& call, int64_t extra) {
  const std::vector<Operand> parts = call.operands(0);
  int64_t rank = 0;
  for (const Operand& part : parts) {
    TORCH_CHECK(part.rank() + extra > 0, "cat: a tensor with no dimensions cannot be joined");
    rank = std::max(rank, part.rank());
  }
  std::vector<Tensor> values;
  for (const Operand& part : parts) {
    // `cat` skips an empty vector, whatever the rank of the rest.
    const bool skipped = !extra && rank > 1 && part.rank() == 1 && part.shape()[0] == 0;
    values.push_back(skipped ? part.value.flatten() : call.batched(part));
  }
  const bool all_empty = !extra && rank == 1 && std::ranges::all_of(parts, [](const Operand& part) {
    return part.shape()[0] == 0;
  });
  call[0] = values;
  call[1] = all_empty ? 1 : physical_dim(call[1].toInt(), rank + extra);
  call.run();
}

// The rules of random operators run under `randomness="different"`, or when nothing is drawn.
void random_elementwise(Call& call) {
  TORCH_CHECK(!call.in_place() || call.operand(1).rank() <= call.operand(0).rank(),
              call.op.operator_name().name, ": `", call.name_of_argument(1),
              "` has more dimensions than the tensor being filled");
  broadcast_operands(call);
  call.run();
}

void random_fill(Call& call) {
  call.is_tensor(1) ? random_elementwise(call) : call.run();
}

// Each row along the last dimension is one distribution.
void random_rows(Call& call) {
  const bool matrix_at_most = call.arity() > 2;
  check_rank(call, 0, 1, matrix_at_most ? 2 : call.operand(0).rank());
  const Tensor self = call.batched(0);
  call[0] = self.flatten(0, -2).contiguous();
  call.run();
  call.result() = call.result().unflatten_symint(0, self.sym_sizes().slice(0, self.dim() - 1));
}

const RegisterRules creation_rules({
    {{"clone", "_to_copy", "empty_like", "zeros_like", "ones_like", "full_like", "rand_like",
      "rand_like.generator", "randn_like", "randn_like.generator", "randint_like",
      "randint_like.generator", "randint_like.low_dtype", "randint_like.low_generator_dtype"},
     in_memory_format},
    {{"new_empty", "new_zeros", "new_ones", "new_full", "rand", "rand.generator", "randn",
      "randn.generator", "randint", "randint.generator", "randint.low", "randint.low_generator",
      "normal.float_float"},
     with_size},
    {{"resize_", "resize_as_"}, resize},
    {{"_new_zeros_with_same_feature_meta"}, zeros_for_tangent},
    {{"cat"}, [](Call& call) { join(call, 0); }},
    {{"stack"}, [](Call& call) { join(call, 1); }},
    {{"bernoulli",
      "bernoulli.p",
      "bernoulli.Tensor",
      "binomial",
      "poisson",
      "_standard_gamma",
      "normal.Tensor_Tensor",
      "normal.Tensor_float",
      "normal.float_Tensor",
      "normal_functional",
      "cauchy",
      "exponential",
      "geometric",
      "log_normal",
      "uniform",
      "random",
      "random.from",
      "random.to",
      "native_dropout",
      "_fused_dropout"},
     random_elementwise},
    {{"bernoulli_.Tensor", "bernoulli_.float", "cauchy_", "exponential_", "geometric_",
      "log_normal_", "normal_", "uniform_", "random_", "random_.from", "random_.to"},
     random_fill},
    {{"multinomial", "_sample_dirichlet"}, random_rows},
});

}  // namespace

}  // namespace torchext::rules
