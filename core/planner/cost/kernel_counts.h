// The distinct kernels of some work, so that each is timed once.

#ifndef MESHPLAN_CORE_PLANNER_COST_KERNEL_COUNTS_H_
#define MESHPLAN_CORE_PLANNER_COST_KERNEL_COUNTS_H_

#include <cstdint>
#include <map>
#include <ranges>
#include <tuple>
#include <utility>

#include "core/runner/work.h"

namespace meshplan {

class KernelCounts {
 public:
  void Add(const Kernel& kernel) {
    const Shape shape{kernel.family, kernel.dtype.bytes(), kernel.flop, kernel.bytes,
                      kernel.depth,  kernel.outputs,       kernel.runs};
    ++counts_.try_emplace(shape, kernel, 0).first->second.second;
  }

  void Add(const Work& work) {
    for (const Kernel& kernel : work.kernels) Add(kernel);
  }

  // Of what `seconds` gives for each kernel that was added.
  template <typename Function>
  double Sum(const Function& seconds) const {
    double sum = 0;
    for (const auto& [kernel, count] : std::views::values(counts_)) sum += count * seconds(kernel);
    return sum;
  }

 private:
  using Shape = std::tuple<Kernel::Family, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>;

  std::map<Shape, std::pair<Kernel, int>> counts_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_KERNEL_COUNTS_H_
