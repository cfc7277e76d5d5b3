// Changes the sizes in a graph: for another largest batch, or to drop their symbols.

#ifndef MESHPLAN_CORE_GRAPH_RESIZE_H_
#define MESHPLAN_CORE_GRAPH_RESIZE_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/graph/graph.h"

namespace meshplan {

// Replaces each symbol in the graph's types and arguments, its backward graphs' too, and gives
// every integer its new bound. A tensor keeps the order of its dimensions in memory.
void MapSymbols(Graph& graph, absl::FunctionRef<Digit(const Digit&)> replace);

// Leaves only the bounds, so that calls which do the same for the largest batch are equal.
void DropSymbols(Graph& graph);

// The graph, and its evaluation, for at most `batch` rows of at most `seq` tokens. 0 leaves either
// as it is. The error names the one that the graph cannot take.
absl::StatusOr<Graph> Resized(Graph graph, int64_t batch, int64_t seq);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_RESIZE_H_
