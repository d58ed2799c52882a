// Whether this machine will do for a package. It mirrors machine.py.
#pragma once

#include <ATen/Version.h>
#include <dlfcn.h>
#include <sys/utsname.h>
#include <torch/cuda.h>
#include <torch/version.h>

#include "manifest.h"

namespace opsreg::detail {

// It asks the driver, so that building needs no CUDA toolkit.
inline std::string gpu_name(int index) {
  constexpr int kMajor = 75, kMinor = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
  static void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  auto get = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
  auto ask = reinterpret_cast<int (*)(int*, int, int)>(dlsym(driver, "cuDeviceGetAttribute"));
  int device, major, minor;
  if (!get || !ask || get(&device, index) || ask(&major, kMajor, device) ||
      ask(&minor, kMinor, device)) {
    throw PackageError("the CUDA driver knows no GPU ", index);
  }
  return c10::str("sm", major, minor);
}

inline void check_machine(const std::string& path, const Manifest& built, int gpu) {
  auto refuse = [&](const std::string& need, const std::string& have) {
    return PackageError(path, " was built for ", need, ", but this is ", have, "; package it here");
  };
  const std::string series = c10::str(TORCH_VERSION_MAJOR, ".", TORCH_VERSION_MINOR, ".");
  if (!built.torch_version.starts_with(series)) {
    throw refuse("torch " + built.torch_version, "torch " TORCH_VERSION);
  }
  if (utsname host; uname(&host) == 0 && built.processor != host.machine) {
    throw refuse(built.processor, host.machine);
  }
  if (built.gpu) {
    const std::string need = "an " + *built.gpu + " GPU";
    if (!torch::cuda::is_available()) throw refuse(need, "a machine without one");
    if (std::string here = gpu_name(gpu); here != *built.gpu) throw refuse(need, "an " + here);
  } else {
    const std::string &need = built.cpu_capability, here = at::get_cpu_capability();
    if (need != here && need != "DEFAULT" && !(need == "AVX2" && here == "AVX512")) {
      throw refuse("a CPU with " + need, "one with " + here);
    }
  }
}

}  // namespace opsreg::detail
