#include "core/meta_info/analyze.h"

#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "core/base/checked.h"
#include "core/base/status.h"
#include "core/meta_info/elementwise.h"

namespace meshplan {
namespace {

// For MetaInfo's times, which know no cluster.
constexpr double kFlopPerSecond = 1.9e12;

void Add(int64_t& sum, int64_t term) { sum = CheckedSum(sum, term); }

void CountFlop(const Work& work, int64_t& node_flop, absl::int128& total_flop,
               absl::int128& matmul_flop) {
  for (const Kernel& kernel : work.kernels) {
    Add(node_flop, kernel.flop);
    total_flop += kernel.flop;
    if (kernel.kind != Kernel::kOther) matmul_flop += kernel.flop;
  }
}

// Describes a traced graph's nodes, in order.
class Analyzer {
 public:
  Analyzer(const Graph& graph, const Trace& trace)
      : graph_(graph), trace_(trace), storages_(trace.storage_bytes.size()) {
    for (const Input& input : graph.inputs) {
      Storage& storage = StorageOf(input.value);
      storage.first_value = input.value;
      // The fake device has held all inputs at once, so these sums fit.
      if (input.kind == InputKind::kParameter) {
        analysis_.totals.parameter_bytes += Bytes(input);
        analysis_.parameter_sizes.emplace_back(graph.value_names[input.value], Bytes(input));
      }
      if (input.kind == InputKind::kBuffer) analysis_.totals.buffer_bytes += Bytes(input);
      if (input.kind == InputKind::kParameter || input.kind == InputKind::kBuffer) {
        storage.state = &input;
      }
    }
    for (NodeId id = 0; id < graph.nodes.size(); ++id) {
      for (StorageId saved : trace.nodes[id].saved) {
        storages_[saved].in_global_context = storages_[saved].state == nullptr;
      }
      for (ValueId output : graph.nodes[id].outputs) {
        if (!StorageOf(output).first_value) StorageOf(output).first_value = output;
      }
    }
    analysis_.totals.peak_bytes = trace.peak_bytes;
    analysis_.unmeasured = trace.unmeasured;
    analysis_.nodes.reserve(graph.nodes.size());
  }

  // Throws if a sum overflows.
  void AddNode(NodeId id) {
    const Node& node = graph_.nodes[id];
    MetaInfo& info = analysis_.nodes.emplace_back(
        MetaInfo{.name = node.name, .op = node.op, .module_path = node.module_path});
    const absl::flat_hash_set<StorageId> read = DescribeOperands(node, info);
    ExtendContext(trace_.nodes[id], info);
    DescribeOutputs(node, read, info);

    Totals& totals = analysis_.totals;
    CountFlop(trace_.nodes[id].forward, info.fwd_flop, totals.fwd_flop, totals.fwd_matmul_flop);
    CountFlop(trace_.nodes[id].backward, info.bwd_flop, totals.bwd_flop, totals.bwd_matmul_flop);
    info.fwd_time = static_cast<double>(info.fwd_flop) / kFlopPerSecond;
    info.bwd_time = static_cast<double>(info.bwd_flop) / kFlopPerSecond;
    if (node.is_custom()) info.origin = Origin::kRule;
    if (const Measurement* measured = trace_.nodes[id].measurement) {
      info.origin = Origin::kMeasured;
      info.fwd_time = measured->forward.seconds;
      info.bwd_time = measured->backward.seconds;
      info.fwd_workspace = measured->forward.workspace_bytes;
      info.bwd_workspace = measured->backward.workspace_bytes;
    }
    info.elementwise_cost = ElementwiseCostOf(graph_, trace_, id);
  }

  Analysis Finish() && { return std::move(analysis_); }

 private:
  struct Storage {
    const Input* state = nullptr;  // The parameter or buffer that it holds.
    std::optional<ValueId> first_value;
    bool in_global_context = false, in_current_context = false;
  };

  Storage& StorageOf(ValueId value) { return storages_[trace_.values[value].storage]; }
  int64_t Bytes(const Input& input) const {
    return trace_.storage_bytes[trace_.values[input.value].storage];
  }

  // Returns the storages that the node reads.
  absl::flat_hash_set<StorageId> DescribeOperands(const Node& node, MetaInfo& info) {
    absl::flat_hash_set<ValueId> values;
    absl::flat_hash_set<StorageId> storages;
    for (ValueId value : node.Operands()) {
      if (!values.insert(value).second) continue;
      const Input* state = StorageOf(value).state;
      const bool is_parameter = state != nullptr && state->kind == InputKind::kParameter;
      if (!is_parameter) {
        info.inputs.push_back(trace_.values[value].type);
        Add(info.backward_size, info.inputs.back().bytes());
      }
      if (storages.insert(trace_.values[value].storage).second && state != nullptr) {
        (is_parameter ? info.parameters : info.buffers).push_back(graph_.value_names[state->value]);
        Add(is_parameter ? info.param_size : info.buffer_size, Bytes(*state));
      }
    }
    return storages;
  }

  void ExtendContext(const NodeTrace& node, MetaInfo& info) {
    for (StorageId id : node.saved) {
      Storage& storage = storages_[id];
      if (!storage.in_global_context || std::exchange(storage.in_current_context, true)) continue;
      analysis_.context.push_back(
          {storage.first_value ? graph_.value_names[*storage.first_value] : "",
           trace_.storage_bytes[id]});
      Add(info.saved_size, trace_.storage_bytes[id]);
    }
    Add(analysis_.totals.saved_bytes, info.saved_size);
    info.accumulate_size = analysis_.totals.saved_bytes;
    info.context_end = static_cast<int>(analysis_.context.size());
  }

  void DescribeOutputs(const Node& node, const absl::flat_hash_set<StorageId>& read,
                       MetaInfo& info) {
    for (ValueId value : node.outputs) {
      const ValueTrace& output = trace_.values[value];
      info.outputs.push_back(output.type);
      info.is_alias.push_back(read.contains(output.storage));
      const Storage& storage = storages_[output.storage];
      if (storage.first_value != value) continue;  // An alias, or in an earlier output's storage.
      const int64_t bytes = trace_.storage_bytes[output.storage];
      Add(storage.in_global_context ? info.output_size : info.temp_size, bytes);
      if (storage.in_global_context && !storage.in_current_context) {
        Add(info.accumulate_size, bytes);
      }
    }
  }

  const Graph& graph_;
  const Trace& trace_;
  std::vector<Storage> storages_;  // By StorageId.
  Analysis analysis_;
};

}  // namespace

absl::StatusOr<Analysis> Analyze(const Graph& graph, Runner& runner) {
  ASSIGN_OR_RETURN(const Trace trace, runner.TraceGraph(graph));
  Analyzer analyzer(graph, trace);
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    try {
      analyzer.AddNode(id);
    } catch (const std::overflow_error& error) {
      return Invalid("node ", Quoted(graph.nodes[id].name), ": ", error.what());
    }
  }
  return std::move(analyzer).Finish();
}

}  // namespace meshplan
