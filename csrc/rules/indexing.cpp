// Advanced indexing. The example's number is one more index, and never an offset added to another,
// so torch checks each index against one example's bounds.
#include "rules/support.h"

namespace torchext::rules {
namespace {

using Indices = c10::List<std::optional<Tensor>>;

bool is_mask(const Tensor& index) {
  return index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
}

bool has_mask(const std::vector<Operand>& indices) {
  return std::ranges::any_of(indices, [](const Operand& index) { return is_mask(index.value); });
}

// Calls the operator again with the positions that each mask selects.
void without_masks(const OperatorHandle& op, Stack& stack) {
  const Values arguments = arguments_of(op, stack);
  const SymIntArrayRef shape = arguments[0].toTensor().sym_sizes();
  Indices indices;
  for (const IValue& item : arguments[1].toListRef()) {
    const auto index = item.toOptional<Tensor>();
    if (!index || !is_mask(*index)) {
      indices.push_back(index);
      continue;
    }
    TORCH_CHECK_INDEX(indices.size() + index->dim() <= shape.size() &&
                          shape.slice(indices.size(), index->dim()) == index->sym_sizes(),
                      "a mask of shape ", index->sym_sizes(), " does not fit a tensor of shape ",
                      shape, " at dimension ", indices.size());
    for (const Tensor& positions : index->nonzero().unbind(1)) {
      indices.push_back(positions);
    }
  }
  arguments[1] = indices;
  op.callBoxed(&stack);
}

// The physical indices for a call, and how its result's dimensions are ordered.
class Plan {
 public:
  Plan(const Call& call, const Operand& self, const std::vector<Operand>& logical) {
    TORCH_CHECK_INDEX(static_cast<int64_t>(logical.size()) <= self.rank(),
                      "too many indices for a tensor with ", self.rank(), " dimensions");
    int64_t first = -1, end = 0, count = 0, index_rank = 0;
    bool per_example = false;
    for (size_t d = 0; d < logical.size(); ++d) {
      if (logical[d].defined()) {
        first = first < 0 ? d : first;
        end = d + 1;
        count += 1;
        index_rank = std::max(index_rank, logical[d].rank());
        per_example |= logical[d].batched;
      }
    }
    if (self.batched) {
      indices.push_back(per_example ? std::optional(example_numbers(call, self.value, index_rank))
                                    : std::nullopt);
    }
    for (const Operand& index : logical) {
      indices.push_back(index.defined() ? std::optional(aligned(index, index_rank)) : std::nullopt);
    }
    // Adjacent indices leave their dimensions in place. Scattered ones put them first.
    const bool adjacent = end - first == count;
    rank = self.rank() - count + index_rank;
    if (!per_example) {
      from_ = {adjacent ? 0 : index_rank};
      to_ = {0};
    } else if (!self.batched) {
      from_ = {adjacent ? first : 0};
      to_ = {0};
    } else if (adjacent) {
      from_ = dims_between(1, 1 + index_rank);
      to_ = dims_between(1 + first, 1 + first + index_rank);
    }
  }

  Tensor to_logical(const Tensor& t) const { return from_ == to_ ? t : t.movedim(from_, to_); }
  Tensor to_physical(const Tensor& t) const { return from_ == to_ ? t : t.movedim(to_, from_); }

  Indices indices;
  // Of one example's result.
  int64_t rank;

 private:
  at::DimVector from_, to_;
};

void index(Call& call) {
  const std::vector<Operand> indices = call.operands(1);
  if (has_mask(indices)) {
    return call.decompose(without_masks);
  }
  const Plan plan(call, call.operand(0), indices);
  call[1] = plan.indices;
  call.run();
  call.result() = plan.to_logical(call.result());
}

// `self[mask] = scalar` needs no count of the selected elements.
bool fill_masked(Call& call, const std::vector<Operand>& indices) {
  const Operand self = call.operand(0), value = call.operand(2);
  const auto given = [](const Operand& index) { return index.defined(); };
  const auto mask = std::ranges::find_if(indices, given);
  const int64_t before = mask - indices.begin();
  if (std::ranges::count_if(indices, given) != 1 || call[3].toBool() || value.rank() > 1 ||
      c10::multiply_integers(value.shape()) != 1 || before + mask->rank() > self.rank() ||
      self.shape().slice(before, mask->rank()) != mask->shape()) {
    return false;
  }
  const Tensor where = pad_rank_right(
      pad_rank(call.batched(*mask).to(self.value.device(), at::kBool), before + mask->rank()),
      self.rank());
  const Tensor filled =
      aligned(value, self.rank()).to(self.value.options()).where(where, self.value);
  call.returns(call.in_place() ? self.value.copy_(filled) : filled);
  return true;
}

void index_put(Call& call) {
  const std::vector<Operand> indices = call.operands(1);
  if (has_mask(indices)) {
    return fill_masked(call, indices) ? void() : call.decompose(without_masks);
  }
  const Tensor self = call.batched(0);
  const Plan plan(call, {self, true}, indices);
  const Operand given = call.operand(2);
  Tensor values = given.batched ? given.value : given.value.unsqueeze(0);
  while (values.dim() > plan.rank + 1 && values.sym_size(1) == 1) {
    values = values.squeeze(1);
  }
  TORCH_CHECK(values.dim() <= plan.rank + 1, "index_put: values of shape ", given.shape(),
              " do not broadcast to the indexed elements");
  call[0] = self;
  call[1] = plan.indices;
  call[2] = plan.to_physical(pad_rank(values, plan.rank)).to(self.device());
  call.run();
}

const RegisterRules indexing_rules({
    {{"index.Tensor", "_unsafe_index.Tensor"}, index},
    {{"index_put", "index_put_", "_index_put_impl", "_index_put_impl_", "_unsafe_index_put"},
     index_put},
});

}  // namespace
}  // namespace torchext::rules
