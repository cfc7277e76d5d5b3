// The checks that a graph passes before anything else reads it. All other code may then assume that
// values are defined before they are read, and that no input's size overflows 64 bits.

#ifndef MESHPLAN_CORE_GRAPH_VALIDATE_H_
#define MESHPLAN_CORE_GRAPH_VALIDATE_H_

#include <cstdint>
#include <limits>
#include <string_view>

#include "absl/status/status.h"
#include "core/graph/graph.h"

namespace meshplan {

struct GraphLimits {
  int nodes = 500'000;
  int inputs = 100'000;
  int list_depth = 4;
  int list_length = 65'536;
  int name_length = 1024;  // In bytes.
  int rank = 16;

  static constexpr GraphLimits None() {
    constexpr int kMax = std::numeric_limits<int>::max();
    return {kMax, kMax, kMax, kMax, kMax, kMax};
  }
};

// An INVALID_ARGUMENT with the field, its value and the limit, if the value is above the limit.
absl::Status CheckLimit(std::string_view field, int64_t value, int64_t limit);

// Checks all that needs no knowledge of operators. The error names the input, node or field.
absl::Status ValidateGraph(const Graph& graph, const GraphLimits& limits = {});

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_VALIDATE_H_
