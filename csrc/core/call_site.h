// Where in the user's Python an operator was called.
#pragma once

#include <functional>
#include <string>

namespace torchext {

struct CallSite {
  std::string file;
  int line = 0;

  std::string str() const { return file + ":" + std::to_string(line); }
};

// Both are set by the bindings.
inline std::function<CallSite()> find_call_site;
// Issues a Python `UserWarning` at `site`. Throws if warnings are errors.
inline std::function<void(const std::string& message, const CallSite& site)> warn_at;

}  // namespace torchext
