// Matrix products. A shared factor stays whole, so that its gradient is one product too.
#include "rules/support.h"

namespace torchext::rules {
namespace {

// A layer multiplies by its transposed weight. Unlike `mm`, `bmm` then gives that a gradient which
// must be copied into the weight's layout. With few rows it is cheaper to transpose those.
bool prefers_transposing(const Operand& rows, const Tensor& weight) {
  if (!may_need_gradient(weight) || weight.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
      rows.value.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || weight.stride(1) != 1 ||
      weight.size(1) != rows.value.size(-1)) {
    return false;
  }
  const int64_t count = rows.value.size(-2), in = weight.size(1), out = weight.size(2);
  return takes(Shortcut::kTransposedProduct, 2 * count * (in + out) < in * out);
}

// ...,N,K x ...,K,M, where `...` is empty or one dimension.
Tensor product(const Call& call, const Operand& a, const Operand& b) {
  if (!a.batched && !b.batched) {
    return a.rank() == 2 ? a.value.mm(b.value) : a.value.bmm(b.value);
  }
  const int64_t rank = a.rank();
  TORCH_CHECK(
      a.shape().back() == b.shape()[rank - 2] && (rank == 2 || a.shape()[0] == b.shape()[0]),
      call.op.operator_name().name, ": shapes ", a.shape(), " and ", b.shape(),
      " cannot be multiplied");
  if (a.shape().back() == 1 && a.value.scalar_type() == b.value.scalar_type()) {
    // An outer product, as in the per-example gradient of a linear layer. Its layout follows the
    // operands', so fix it: a product of matrices is contiguous.
    return a.value.contiguous().mul(b.value.contiguous()).contiguous();
  }
  if (b.batched && rank == 2 && (a.batched || !may_need_gradient(a.value)) &&
      prefers_transposing(a, b.value)) {
    return b.value.mT().bmm(call.batched(a).mT()).mT().contiguous();
  }
  if (a.batched && b.batched) {
    return rank == 2
               ? a.value.bmm(b.value)
               : split_out(merge_into(a.value, 0).bmm(merge_into(b.value, 0)), 0, call.batch_size);
  }
  if (a.batched) {
    // B,N,K x K,M -> (B*N),K x K,M
    const Tensor rows = product(call, {merge_into(a.value, rank - 2)}, b);
    return split_out(rows, rank - 2, call.batch_size);
  }
  if (b.shape().back() == 1) {
    return product(call, {b.value.mT(), true}, {a.value.mT()}).mT();
  }
  if (rank == 2 && !may_need_gradient(a.value)) {
    return call.batched(a).bmm(b.value);
  }
  // N,K x B,K,M -> N,K x K,(B*M)
  return split_out(product(call, a, {merge_into(b.value, rank - 1)}), rank - 1, call.batch_size);
}

Operand as_column(const Operand& vector) {
  return {vector.value.unsqueeze(-1), vector.batched};
}
Operand as_row(const Operand& vector) {
  return {vector.value.unsqueeze(-2), vector.batched};
}

// The product of arguments `first` and `first + 1`, which have the given ranks.
Tensor product_of(const Call& call, size_t first, int64_t left, int64_t right) {
  check_rank(call, first, left, left);
  check_rank(call, first + 1, right, right);
  Operand a = call.operand(first), b = call.operand(first + 1);
  Tensor result = product(call, left == 1 ? as_row(a) : a, right == 1 ? as_column(b) : b);
  result = right == 1 ? result.squeeze(-1) : result;
  return left == 1 ? result.squeeze(-1) : result;
}

Rule multiply(int64_t left, int64_t right) {
  return [=](Call& call) { call.returns(product_of(call, 0, left, right)); };
}

// beta * self + alpha * product
void add_to_product(Call& call, Tensor result, bool batched, int64_t rank) {
  const Operand self = call.operand(0);
  // The kernel converts these to the tensors' dtype.
  const auto factor = [&](size_t i) {
    const at::Scalar given = call[i].toScalar();
    return at::isIntegralType(result.scalar_type(), /*includeBool=*/false)
               ? at::Scalar(given.toLong())
               : given;
  };
  const at::Scalar beta = factor(3), alpha = factor(4);
  TORCH_CHECK(self.value.scalar_type() == result.scalar_type(), call.op.operator_name().name,
              ": cannot add ", self.value.scalar_type(), " to a product of ", result.scalar_type());
  result = call.batched({alpha.equal(1) ? result : result.mul(alpha), batched});
  const Tensor addend = aligned(self, rank).expand_as(result);
  // With beta = 0, even a NaN in `self` is ignored.
  call.returns(beta.equal(0) ? result.add(addend.masked_fill(addend.new_ones({}, at::kBool), 0))
                             : result.add(addend, beta));
}

// The same in one kernel, which rounds once, as one example's does. It copies `self` for each.
Tensor fused(Call& call, const Tensor& self, Operand a, const Operand& b) {
  const int64_t rank = a.rank();
  if (!a.batched && !b.batched) {
    a = {call.batched(a), true};
  }
  // The batch joins the matrices, the rows of `a`, or the columns of `b`.
  const int64_t dim = a.batched && b.batched ? 0 : a.batched ? rank - 2 : rank - 1;
  const at::Scalar beta = call[3].toScalar(), alpha = call[4].toScalar();
  if (rank == 2 && a.batched && b.batched) {
    return self.baddbmm(a.value, b.value, beta, alpha);
  }
  Shape shape(a.shape());
  shape.back() = b.shape().back();
  shape.insert(shape.begin(), call.batch_size);
  const Tensor addend = merge_into(self.expand_symint(shape), dim),
               x = a.batched ? merge_into(a.value, dim) : a.value,
               y = b.batched ? merge_into(b.value, dim) : b.value;
  return split_out(rank == 2 ? addend.addmm(x, y, beta, alpha) : addend.baddbmm(x, y, beta, alpha),
                   dim, call.batch_size);
}

Rule multiply_add(int64_t left, int64_t right) {
  return [=](Call& call) {
    const int64_t rank = std::min(left, right);
    check_rank(call, 0, 0, rank);
    if (const Operand a = call.operand(1), b = call.operand(2);
        at::isReducedFloatingType(a.value.scalar_type()) && a.rank() == left && b.rank() == right) {
      const Tensor self = aligned(call.operand(0), rank);
      return call.returns(right == 1 ? fused(call, self.unsqueeze(-1), a, as_column(b)).squeeze(-1)
                                     : fused(call, self, a, b));
    }
    const bool batched = call.operand(1).batched || call.operand(2).batched;
    add_to_product(call, product_of(call, 1, left, right), batched, rank);
  };
}

// B,N,K x B,K,M, plus `self`.
Tensor own_layers(const Call& call, const Operand& self, const Operand& rows, const Tensor& weight,
                  const at::Scalar& beta, const at::Scalar& alpha) {
  if (self.value.scalar_type() == weight.scalar_type() && prefers_widening(rows.value, weight)) {
    return own_layers(call, {self.value.to(at::kFloat), self.batched},
                      {rows.value.to(at::kFloat), rows.batched}, weight.to(at::kFloat), beta, alpha)
        .to(weight.scalar_type());
  }
  const Tensor each = call.batched(rows);
  if (call.batch_size.maybe_as_int() == 1) {
    // A chunk of one. The backward of `addmm` suits itself to the weight's layout.
    const Tensor addend = self.batched ? self.value.squeeze(0) : self.value;
    return addend.addmm(each.squeeze(0), weight.squeeze(0), beta, alpha).unsqueeze(0);
  }
  if (self.rank() == 1 && prefers_transposing(rows, weight)) {
    return self.value.unsqueeze(-1).baddbmm(weight.mT(), each.mT(), beta, alpha).mT().contiguous();
  }
  return aligned(self, 2).baddbmm(each, weight, beta, alpha);
}

// The layer of every network, so it keeps its fused kernel where it can.
void addmm(Call& call) {
  const Operand self = call.operand(0), a = call.operand(1), b = call.operand(2);
  if (a.rank() == 2 && b.rank() == 2 && self.rank() <= 2) {
    const at::Scalar beta = call[3].toScalar(), alpha = call[4].toScalar();
    const bool adds_to_rows =
        self.batched ? self.rank() == 2 && self.shape()[0] == a.shape()[0] : self.rank() <= 1;
    if (a.batched && !b.batched && adds_to_rows) {
      const Tensor addend = self.batched ? merge_into(self.value, 0) : self.value;
      const Tensor rows = addend.addmm(merge_into(a.value, 0), b.value, beta, alpha);
      return call.returns(split_out(rows, 0, call.batch_size));
    }
    if (b.batched && (a.batched || !may_need_gradient(a.value))) {
      return call.returns(own_layers(call, self, a, b.value, beta, alpha));
    }
  }
  multiply_add(2, 2)(call);
}

// To a shared layer, the batch is one more leading dimension.
void linear(Call& call) {
  const Operand input = call.operand(0), weight = call.operand(1), bias = call.operand(2);
  if (weight.batched || bias.batched || weight.rank() != 2 || input.rank() < 1 ||
      (bias.defined() && bias.rank() != 1)) {
    return expand_kernel_of(call, DispatchKey::CompositeImplicitAutograd);
  }
  // The kernel makes one product only of rows that are contiguous.
  call[0] = input.value.contiguous();
  call.run();
}

// `rule`, for a product of arguments `first` and `first + 1`, unless its kernel would mix examples.
Rule kept_apart(size_t first, Rule rule) {
  return [=](Call& call) {
    if (!at::isReducedFloatingType(call[first].toTensor().scalar_type())) {
      return rule(call);
    }
    const Operand a = call.operand(first), b = call.operand(first + 1);
    const auto spans = [&](const SymInt& length) {
      return tiles_would_span_rows(a.value, b.value, length);
    };
    // The gradient of each factor sums over a dimension of the other.
    const auto in_backward = [&](const Operand& x, const Operand& other) {
      return x.batched && may_need_gradient(x.value) && std::ranges::any_of(other.shape(), spans);
    };
    const bool mixes =
        a.rank() > 0 && (spans(a.shape().back()) || in_backward(a, b) || in_backward(b, a));
    mixes ? in_float32(call, rule) : rule(call);
  };
}

const RegisterRules matmul_rules({
    {{"linear"}, kept_apart(0, linear)},
    {{"dot"}, kept_apart(0, multiply(1, 1))},
    {{"mv"}, kept_apart(0, multiply(2, 1))},
    {{"mm"}, kept_apart(0, multiply(2, 2))},
    {{"bmm"}, kept_apart(0, multiply(3, 3))},
    {{"addmv"}, kept_apart(1, multiply_add(2, 1))},
    {{"addmm"}, kept_apart(1, addmm)},
    {{"baddbmm"}, kept_apart(1, multiply_add(3, 3))},
});

}  // namespace
}  // namespace torchext::rules
