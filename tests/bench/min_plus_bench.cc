#include <random>
#include <vector>

#include "benchmark/benchmark.h"
#include "core/solver/primitives/min_plus.h"
#include "tests/core/solver/scalar_min_plus.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/bench/min_plus_bench.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace meshplan::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Twelve chains of add and min in registers, which hide the latencies and load nothing. Returns
// how many of each it did.
template <typename... Vectors>
double RunChains(float* result, Vectors... chains) {
  constexpr int kRounds = 10'000;
  const hn::ScalableTag<float> d;
  const auto step = hn::Set(d, *result), limit = hn::Set(d, *result * 1e4F);
  for (int round = 0; round < kRounds; ++round) {
    ((chains = hn::Min(hn::Add(chains, step), limit)), ...);
  }
  *result = (hn::ReduceSum(d, chains) + ...);
  return 1.0 * kRounds * sizeof...(chains) * hn::Lanes(d);
}

double AddAndMin(float* result) {
  const auto at = [](float start) HWY_ATTR { return hn::Iota(hn::ScalableTag<float>(), start); };
  return RunChains(result, at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), at(9),
                   at(10), at(11));
}

}  // namespace
}  // namespace meshplan::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshplan {
namespace {

HWY_EXPORT(AddAndMin);

void Limit(benchmark::State& state) {
  for ([[maybe_unused]] auto iteration : state) {
    float result = 1;
    benchmark::DoNotOptimize(result);
    state.counters["operations"] = HWY_DYNAMIC_DISPATCH(AddAndMin)(&result);
    benchmark::DoNotOptimize(result);
  }
  state.SetLabel(MinPlusTarget());
}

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
  state.counters["operations"] = 1.0 * n * n * n;
}

BENCHMARK(Limit)->Name("limit");
// A node has about 5 or 6 options on each axis: these are meshes of two and of three axes.
BENCHMARK(Square<MinPlus>)->Name("kernel")->Arg(25)->Arg(36)->Arg(125)->Arg(216);
BENCHMARK(Square<ScalarMinPlus>)->Name("scalar")->Arg(25)->Arg(36)->Arg(125)->Arg(216);

}  // namespace
}  // namespace meshplan
#endif
