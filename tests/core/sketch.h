#ifndef MESHPLAN_TESTS_CORE_SKETCH_H_
#define MESHPLAN_TESTS_CORE_SKETCH_H_

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/graph/arg.h"

namespace meshplan {

inline const Arg kNone = Argument::None{};

inline Arg List(const std::vector<Arg>& items) {
  return Argument::List(items.begin(), items.end());
}

// Builds a graph in a few lines. Node i is named "ni", and the last node gives the outputs.
struct Sketch {
  Graph graph;

  Value Add(InputKind kind, TensorType type, bool requires_grad) {
    const ValueId id = graph.AddValue(absl::StrCat("x", graph.inputs.size()));
    graph.inputs.push_back({id, kind, std::move(type), requires_grad});
    return {id};
  }
  Value Data(Shape shape, DType dtype = DType::kFloat32) {
    return Add(InputKind::kUser, {dtype, std::move(shape)}, false);
  }
  Value Activation(Shape shape, DType dtype = DType::kFloat32) {
    return Add(InputKind::kUser, {dtype, std::move(shape)}, true);
  }
  Value Weight(Shape shape, DType dtype = DType::kFloat32) {
    return Add(InputKind::kParameter, {dtype, std::move(shape)}, true);
  }

  // `op` is like "add.Tensor". Returns the first output.
  Value Op(std::string_view op, const std::vector<Arg>& args, int outputs = 1) {
    const std::pair<std::string, std::string> name = absl::StrSplit(op, '.');
    Node node = {.name = absl::StrCat("n", graph.nodes.size()),
                 .op = "aten." + name.first,
                 .overload = name.second,
                 .args = {args.begin(), args.end()}};
    const Value first = {static_cast<ValueId>(graph.value_names.size())};
    for (int i = 0; i < outputs; ++i) {
      node.outputs.push_back(graph.AddValue(i == 0 ? node.name : absl::StrCat(node.name, "_", i)));
    }
    graph.outputs = node.outputs;
    graph.nodes.push_back(std::move(node));
    return first;
  }

  Node& last() { return graph.nodes.back(); }
};

}  // namespace meshplan

#endif  // MESHPLAN_TESTS_CORE_SKETCH_H_
