#include "core/keys.h"

namespace torchext::keys {
namespace {

// Who holds `key`, as torch recorded it; empty if nobody does.
std::string holder_of(DispatchKey key) {
  auto& dispatcher = c10::Dispatcher::singleton();
  if (dispatcher.hasBackendFallbackForDispatchKey(key)) {
    // Only the refusal of a second fallback tells where the first came from.
    try {
      dispatcher.registerFallback(key, c10::KernelFunction::makeFallthrough(), "torchext");
    } catch (const c10::Error& error) {
      const std::string message = error.what_without_backtrace();
      const size_t begin = message.find("previous registration");
      if (begin != std::string::npos) {
        return "a fallback (" + message.substr(begin, message.find(", new", begin) - begin) + ")";
      }
    }
    return "a fallback";
  }
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (op && op->hasKernelForDispatchKey(key)) {
      return c10::str("a kernel for ", name);
    }
  }
  return "";
}

}  // namespace

void check_free(DispatchKey key, const char* layer) {
  const std::string holder = holder_of(key);
  TORCH_CHECK(holder.empty(), "torchext's ", layer, " cannot be used: the dispatch key ", key,
              " is already held by ", holder,
              ". Run without the library that registered it. torchext's other layers still work.");
}

void install(DispatchKey key, torch::CppFunction kernel) {
  // Leaked: kernels may still run while static objects are being destroyed.
  auto* library = new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
  library->fallback(std::move(kernel));
}

void install(DispatchKey key, const OperatorHandle& op, c10::KernelFunction kernel) {
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>();
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "torchext"));
}

}  // namespace torchext::keys
