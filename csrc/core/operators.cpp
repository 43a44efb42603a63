#include "core/operators.h"

#include "core/arguments.h"

namespace torchext {

std::string qualified(std::string_view name) {
  return name.find("::") == name.npos ? "aten::" + std::string(name) : std::string(name);
}

std::optional<OperatorHandle> try_find_operator(const std::string& name) {
  const size_t dot = name.find('.');
  return c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot), dot == name.npos ? "" : name.substr(dot + 1)});
}

OperatorHandle find_operator(std::string_view name) {
  const auto op = try_find_operator(qualified(name));
  TORCH_CHECK(op, "torchext: this torch has no operator ", qualified(name));
  return *op;
}

std::vector<OperatorHandle> aten_operators() {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<OperatorHandle> found;
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findSchema(name); op && is_aten(*op)) {
      found.push_back(*op);
    }
  }
  return found;
}

}  // namespace torchext
