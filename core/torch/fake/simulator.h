// Runs nodes on a fake device, corrected by what callers' rules and a real device say about them.

#ifndef MESHPLAN_CORE_TORCH_FAKE_SIMULATOR_H_
#define MESHPLAN_CORE_TORCH_FAKE_SIMULATOR_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/types/span.h"
#include "core/runner/measurement.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/ops/operator.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {

class Simulator {
 public:
  // It refers to both. The calibration may be null.
  Simulator(FakeDevice& device, const Calibration* calibration)
      : device_(device), calibration_(calibration) {}

  // For `Interpreter::Hooks::call`.
  Tensors Call(const Node& node, const Operator& op, absl::Span<const at::Tensor> values);

  // For `RunBackward`.
  void BeforeFunction(std::optional<uint64_t> function);

  // That of the node of the last `Call`, or null.
  const Measurement* measurement() const { return measurement_; }

  // The distinct calls so far that the calibration lacks. None if there is no calibration.
  std::vector<Graph> TakeUnmeasured() { return std::move(unmeasured_); }

 private:
  // The autograd functions that one node recorded, by their sequence numbers.
  struct Functions {
    uint64_t begin = 0, end = 0;
    FakeDevice::Correction correction;
  };

  // For a node with a backward graph, which then runs on the same device.
  Tensors WithBackward(const Node& node, absl::Span<const at::Tensor> operands);

  Tensors RunNested(const Graph& graph, absl::Span<const at::Tensor> inputs);

  // The entry that corrects a call, if there is one, and how.
  std::pair<const Calibration::Entry*, TimeScale::Source> LookUp(Graph call);

  FakeDevice& device_;
  const Calibration* calibration_;
  const Measurement* measurement_ = nullptr;
  std::vector<Functions> functions_;  // In order.
  std::optional<uint64_t> running_;   // The `begin` of those that backward is in.
  std::vector<Graph> unmeasured_;
  absl::flat_hash_set<std::string> unmeasured_keys_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_SIMULATOR_H_
