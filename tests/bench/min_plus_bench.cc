#include <random>
#include <vector>

#include "benchmark/benchmark.h"
#include "core/solver/min_plus.h"
#include "tests/core/solver/scalar_min_plus.h"

namespace meshplan {
namespace {

template <auto Product>
void Square(benchmark::State& state) {
  const auto n = static_cast<int>(state.range(0));
  std::mt19937 random(1);
  std::vector<float> a(static_cast<size_t>(n) * n), b = a, out = a;
  for (float& entry : a) entry = std::uniform_real_distribution<float>()(random);
  for (float& entry : b) entry = std::uniform_real_distribution<float>()(random);
  for ([[maybe_unused]] auto iteration : state) {
    Product(a.data(), b.data(), n, n, n, out.data());
    benchmark::DoNotOptimize(out.data());
    benchmark::ClobberMemory();
  }
  state.SetLabel(MinPlusTarget());
}

// A node has about 5 or 6 options on each axis: these are meshes of two and of three axes.
BENCHMARK(Square<MinPlus>)->Name("kernel")->Arg(25)->Arg(36)->Arg(216);
BENCHMARK(Square<ScalarMinPlus>)->Name("scalar")->Arg(25)->Arg(36)->Arg(216);

}  // namespace
}  // namespace meshplan
