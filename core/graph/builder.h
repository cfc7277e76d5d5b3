// Makes a valid graph from parts that refer to each other by name.
//
//   GraphBuilder builder;
//   builder.AddInput({.value = builder.Value("x"), .type = {.shape = {4, 8}}});
//   builder.AddNode({.name = "y", .op = "aten.relu", .args = {builder.Operand("x")}});
//   builder.AddOutput("y");
//   absl::StatusOr<Graph> graph = std::move(builder).Build();

#ifndef MESHPLAN_CORE_GRAPH_BUILDER_H_
#define MESHPLAN_CORE_GRAPH_BUILDER_H_

#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/validate.h"

namespace meshplan {

class GraphBuilder {
 public:
  // The value of this name, whether or not anything defines it yet.
  ValueId Value(std::string_view name);
  Argument Operand(std::string_view name) { return {Argument::Value{Value(name)}}; }

  void AddInput(Input input);
  // A node without outputs gets one, which has its name.
  void AddNode(Node node);
  void AddOutput(std::string_view name);
  void AddFixedArgument(FixedArgument argument);
  void NameOutput(std::string name) { graph_.output_names.push_back({std::move(name)}); }
  void SetLossKey(std::string key) { graph_.loss_key = std::move(key); }

  // Reports the first fault, as `ValidateGraph` does.
  absl::StatusOr<Graph> Build(const GraphLimits& limits = {}) &&;

 private:
  Graph graph_;
  absl::flat_hash_map<std::string, ValueId> values_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_BUILDER_H_
