// Bytes that are equal exactly when the things that were added are, for finding repeats.

#ifndef MESHPLAN_CORE_GRAPH_KEY_H_
#define MESHPLAN_CORE_GRAPH_KEY_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "core/graph/graph.h"

namespace meshplan {

class Key {
 public:
  Key& Add(int64_t number);
  Key& Add(std::string_view text);
  Key& Add(absl::Span<const int64_t> numbers);
  Key& Add(const TensorType& type);
  Key& Add(absl::Span<const Placement> placements);  // Of one mesh.
  Key& Add(const Graph& graph);                      // What it computes, without any names.

  // What the node computes, without its name and module. `number` stands in for each operand.
  Key& Add(const Node& node, absl::FunctionRef<int64_t(ValueId)> number);

  const std::string& bytes() const { return bytes_; }

 private:
  void AddSymbols(const Size& size);
  void Add(const OpRule& rule);
  void Add(const Argument& argument, absl::FunctionRef<int64_t(ValueId)> number);

  std::string bytes_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_KEY_H_
