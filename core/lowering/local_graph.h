// The part of lowering that works node by node: from a node with global shapes and a strategy, to
// the nodes that one device runs.

#ifndef MESHPLAN_CORE_LOWERING_LOCAL_GRAPH_H_
#define MESHPLAN_CORE_LOWERING_LOCAL_GRAPH_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/types/span.h"
#include "core/graph/arg.h"
#include "core/graph/graph.h"
#include "core/model/model.h"
#include "core/sharding/strategy.h"

namespace meshplan {

// Hands out each name once, with a number after it if it is asked for again.
class Namer {
 public:
  std::string Unique(std::string_view wanted);

 private:
  absl::flat_hash_set<std::string> taken_;
};

// Builds what one device runs for some of a model's nodes. Values named `global` are the model's,
// and those named `local` are of the graph that is built.
class LocalGraph {
 public:
  // With `states_shapes` its nodes have their `shapes`, as a graph needs that becomes a model.
  // With `is_model` it keeps the nodes that only a model may have.
  LocalGraph(const Model& model, Mesh mesh, bool states_shapes = false, bool is_model = false)
      : model_(model), mesh_(std::move(mesh)), states_shapes_(states_shapes), is_model_(is_model) {}

  // One node by itself, with an input for each operand.
  static Graph OfNode(const Model& model, NodeId id, const Strategy& strategy, const Mesh& mesh);

  // An input for this device's part of a value, with the strides of the model's.
  ValueId AddInput(ValueId global, const Placement& placement);

  // Runs a node on `operands`, which are placed as the strategy says, and returns its outputs.
  std::vector<ValueId> AddNode(NodeId id, const Strategy& strategy,
                               absl::Span<const ValueId> operands);

  ValueId Convert(ValueId local, ValueId global, const Placement& from, const Placement& to);

  // The same for linear layers that multiply it in float8, and no other readers. `trains` says that
  // one's weight gets a gradient.
  ValueId ConvertForFp8(ValueId local, ValueId global, const Placement& from, const Placement& to,
                        bool trains);

  // Prepares a parameter that its group gathers in float8 for the linear layers that multiply it
  // so. With `widens`, it returns a copy that any node of an evaluation can read.
  ValueId FromFp8(ValueId local, ValueId global, bool widens);

  // Starts to copy a parameter to the device.
  ValueId FromHost(ValueId local, ValueId global);

  // Between a tensor and its parts along the last axis of `placement`, which one device has all of.
  std::vector<ValueId> Slice(ValueId local, ValueId global, const Placement& placement);
  ValueId Join(absl::Span<const ValueId> parts, ValueId global, const Placement& placement);

  // Of the terms of a node's mean, how many a device has and how many there are. Only their ratio
  // counts. `axes` are those that split what it averages over.
  std::pair<Size, Size> ShareOfMean(NodeId id, const Strategy& strategy, Axes axes) const;

  // One op that the model lacks, as `Emitter::Op` takes it, in the name of `origin`.
  ValueId Apply(std::string_view op, const std::vector<Arg>& args, const Node& origin);

  Graph& graph() { return graph_; }
  void set_mesh(Mesh mesh) { mesh_ = std::move(mesh); }

 private:
  // Names what `emit` emits after a value.
  ValueId EmitFor(ValueId global, absl::FunctionRef<Value(Emitter&)> emit);

  // That of the last axis, in the tensor that the other axes leave to a device.
  Split LocalSplit(const Placement& placement) const;

  // Makes the names of the nodes from `first` on, and of their outputs, unique.
  void NameFrom(size_t first);

  const Model& model_;
  Mesh mesh_;
  const bool states_shapes_, is_model_;
  Graph graph_;
  Namer namer_;
  Derived derived_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_LOCAL_GRAPH_H_
