// Runs a graph's forward pass through LibTorch's dispatcher on any device, fake or real. Like the
// code that fx generates, it drops each value after its last reader.

#ifndef MESHPLAN_CORE_TORCH_OPS_INTERPRETER_H_
#define MESHPLAN_CORE_TORCH_OPS_INTERPRETER_H_

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/graph/graph.h"
#include "core/torch/ops/operator.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {

class Interpreter {
 public:
  // Waits for a collective that has started, and returns its result.
  using Finish = std::function<at::Tensor()>;

  // Each may be left out. What they throw counts as the node's failure. For a collective that
  // overlaps, `after` comes when it is waited for.
  struct Hooks {
    std::function<void(NodeId)> before;
    std::function<void(NodeId, absl::Span<const at::Tensor> outputs)> after;
    // In place of `Operator::Call`.
    std::function<Tensors(const Node&, const Operator&, absl::Span<const at::Tensor> values)> call;
    std::function<Finish(const Collective&, const at::Tensor&)> start_collective;
    // Autocast casts a weight once for all nodes, as in a model. In a program each node casts anew.
    bool shares_casts = false;
  };

  // The graph must be valid, and outlive the interpreter.
  static absl::StatusOr<Interpreter> Create(const Graph& graph, at::Device device);

  const Graph& graph() const { return *graph_; }
  const Operator& op(NodeId node) const { return *steps_[node].op; }  // Not for a collective.

  // By ValueId, whether a node's schema says that it is changed in place.
  std::vector<bool> WrittenValues() const;

  // From the graph's inputs to its outputs.
  absl::StatusOr<Tensors> Run(absl::Span<const at::Tensor> inputs, const Hooks& hooks) const;

 private:
  struct Step {
    std::optional<Operator> op;
    std::vector<ValueId> dropped;
  };
  using Running = std::map<NodeId, Finish>;  // The collectives that overlap.

  Interpreter(const Graph& graph, at::Device device) : graph_(&graph), device_(device) {}

  void RunNode(NodeId id, const Hooks& hooks, Running& running, Tensors& values) const;
  void WaitFor(NodeId id, const Hooks& hooks, Running& running, Tensors& values) const;

  const Graph* graph_;
  at::Device device_;
  std::vector<Step> steps_;  // By NodeId.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_OPS_INTERPRETER_H_
