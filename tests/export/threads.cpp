// threads PACKAGE REQUEST DELTA...: 16 threads ask while the deltas arrive.

#include <iostream>
#include <thread>

#include "opsreg/package.h"

int main(int argc, char** argv) {
  const opsreg::Options options = {.buckets = opsreg::Steps{}, .spare_rows = 200, .gpu_budget = 9e3};
  opsreg::Package package(argv[1], options);
  const auto given = opsreg::safetensors::read(argv[2]);
  const at::Tensor ids = given.at("ids").to(package.device()), answers = given.at("answers");
  std::atomic<int> replies = 0, torn = 0;
  {
    std::vector<std::jthread> threads;
    for (int n = 0; n < 16; ++n) {
      threads.emplace_back([&](std::stop_token stop) {
        for (; !stop.stop_requested(); ++replies) {
          const int64_t first = package.weights_version();
          const at::Tensor reply = package({ids})[0].cpu();
          const at::Tensor due = answers.slice(0, first, package.weights_version() + 2);
          torn += !(due == reply).flatten(1).all(1).any().item<bool>();
        }
      });
    }
    for (int n = 3; n < argc; ++n) package.apply(argv[n]);
  }
  std::cout << replies << " " << torn << " " << package.weights_version() << "\n";
}
