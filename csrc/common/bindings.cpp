// The Python face of every compiled module.
#include <pybind11/pybind11.h>

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

#include "common/operation.h"

namespace py = pybind11;

namespace altopt {
namespace {

struct Operation {
  size_t record_size;
  Runner run;
};

std::map<std::string, Operation>& operations() {
  static std::map<std::string, Operation> by_name;
  return by_name;
}

void run(const std::string& name, const py::bytes& table, int64_t count, uintptr_t device_table, int threads,
         int device, uintptr_t stream) {
  const auto found = operations().find(name);
  const std::string_view records = table;
  if (found == operations().end() || records.size() != count * found->second.record_size) {
    throw std::runtime_error("altopt's compiled module does not match its Python code (operation " + name +
                             "): rebuild or reinstall altopt");
  }
  const void* on_device = device_table ? reinterpret_cast<const void*>(device_table) : records.data();
  py::gil_scoped_release unlocked;
  found->second.run({records.data(), on_device, count, threads, device, reinterpret_cast<void*>(stream)});
}

py::list instruction_sets() {
  py::list fastest_first;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    fastest_first.append("avx512");
  }
  if (avx2) fastest_first.append("avx2");
#endif
  fastest_first.append("portable");
  return fastest_first;
}

}  // namespace

bool register_operation(const char* name, size_t record_size, Runner run) {
  return operations().emplace(name, Operation{record_size, run}).second;
}

}  // namespace altopt

PYBIND11_MODULE(ALTOPT_MODULE, module) {
  module.def("run", &altopt::run);
  module.def("instruction_sets", &altopt::instruction_sets);
}
