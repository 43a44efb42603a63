// The Python module, and the settings of autocast and of the autograd fallback.
#include "autocast/cache.h"
#include "autocast/kernel.h"
#include "autocast/region.h"
#include "bindings/bindings.h"
#include "core/keys.h"
#include "fallback/mode.h"
#include "transforms/dispatch/install.h"

namespace torchext {
namespace {

void bind_autocast(py::module_& m) {
  using namespace autocast;
  py::enum_<Cast>(m, "Cast", py::module_local())
      .value("lower_precision", Cast::kLowerPrecision)
      .value("float32", Cast::kFloat32)
      .value("float32_dtype_argument", Cast::kFloat32DtypeArgument)
      .value("float32_overload", Cast::kFloat32Overload)
      .value("promote", Cast::kPromote)
      .value("banned", Cast::kBanned)
      .value("unchanged", Cast::kUnchanged);
  py::class_<Policy, std::shared_ptr<Policy>>(m, "Policy", py::module_local())
      .def(py::init())
      .def_readwrite("digest", &Policy::digest)
      .def("set", [](Policy& self, const std::string& op, Cast cast, std::string detail) {
        self.set(op, {cast, std::move(detail)});
      });
  const auto slot_of = [](Region& region, const std::string& device) -> auto& {
    return region.policies.at(std::ranges::find(kDevices, at::Device(device).type()) -
                              kDevices.begin());
  };
  py::class_<Region>(m, "Region", py::module_local())
      .def_readwrite("keeps_cache", &Region::keeps_cache)
      .def_readwrite("cache_enabled", &Region::cache_enabled)
      .def_readwrite("detects_overflow", &Region::detects_overflow)
      .def("has_policy",
           [=](Region& self, const std::string& device) { return bool(slot_of(self, device)); })
      .def("adopt_policies",
           [](Region& self, const Region& other) {
             for (size_t i = 0; i < kDevices.size(); ++i) {
               self.policies[i] = other.policies[i] ? other.policies[i] : self.policies[i];
             }
             self.cache_enabled = self.cache_enabled && other.cache_enabled;
           })
      .def("set_policy",
           [=](Region& self, const std::string& device, std::shared_ptr<Policy> policy) {
             slot_of(self, device) = std::move(policy);
           });
  m.def("current_region",
        [] { return current_region() ? std::optional(*current_region()) : std::nullopt; });
  // Gives `type` an `__init__` that calls `notify(self)` inside a region. It is native so that
  // outside one no Python runs, which the compiler would try to trace.
  m.def("notify_of_instances_in_regions", [](py::type type, py::function notify) {
    const auto init = [notify](py::handle self, const py::args&, const py::kwargs&) {
      if (current_region()) {
        notify(self);
      }
    };
    type.attr("__init__") = py::cpp_function(init, py::is_method(type));
  });
  m.def("digest_of_policies", [] {
    std::string digest;
    if (const Region* region = current_region()) {
      for (const auto& policy : region->policies) {
        digest += policy ? policy->digest : "";
      }
    }
    return digest;
  });
  m.def("copy_region", [] { return current_region() ? *current_region() : Region(); });
  m.def("exchange_region", exchange_region);
  m.def("clear_cache", [] {
    cache().clear();
    cache().reset_counts();
  });
  m.def("invalidate_casts", [] { autocast::cache().invalidate_all(); });
  m.def("cache_info", [] {
    const CastCache::Info info = cache().info();
    return std::tuple(info.hits, info.misses, info.bytes);
  });
}

void bind_fallback(py::module_& m) {
  py::enum_<fallback::Mode>(m, "FallbackMode", py::module_local())
      .value("nothing", fallback::Mode::kNothing)
      .value("warn", fallback::Mode::kWarn)
      .value("error", fallback::Mode::kError);
  m.def("fallback_mode", fallback::current_mode);
  m.def("set_fallback_mode", fallback::set_mode);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  m.def("install_transforms", raising([] { install_transforms(fallback::kernel_for_levels()); }));
  m.def("install_autocast", raising([] { autocast::install(); }));
  m.def("install_fallback", raising([] { fallback::install(); }));
  m.attr("FRONT_KEY") = keys::kFront;
  m.attr("ALONE_KEY") = keys::kAlone;
  m.attr("AUTOCAST_KEY") = keys::kAutocast;
  m.attr("FALLBACK_KEY") = keys::kFallback;
  // Leaves a class subscriptable, but not a sequence to C code, which Python cannot express.
  m.def("deny_being_a_sequence", [](py::type type) {
    reinterpret_cast<PyTypeObject*>(type.ptr())->tp_as_sequence->sq_item = nullptr;
  });
  bind_callbacks(m);
  bind_converted(m);
  bind_objects(m);
  bind_hooks(m);
  bind_kernels(m);
  bind_levels(m);
  bind_subsets(m);
  bind_subclasses(m);
  bind_thread(m);
  bind_wrappers(m);
  bind_autocast(m);
  bind_fallback(m);
}

}  // namespace torchext
