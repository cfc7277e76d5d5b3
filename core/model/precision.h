// The pass that puts a graph into mixed precision, and the choice of the dtypes that its parameters
// are stored in.

#ifndef MESHPLAN_CORE_MODEL_PRECISION_H_
#define MESHPLAN_CORE_MODEL_PRECISION_H_

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/runner/runner.h"
#include "core/runner/trace.h"

namespace meshplan {

using DTypesByName = std::map<std::string, DType, std::less<>>;

// The graph in mixed precision, or nothing if that changes no parameter. It narrows only what
// `torch.autocast` or the model itself would:
//
// - What was captured in a half precision is in `compute`.
// - Matrix products, convolutions and attention are too, unless the node keeps its dtype, or the
//   model trains half-precision parameters and so has chosen its float32 ones.
// - Losses, norms, softmax, sums and the like are as wide as they were. Other ops promote.
// - A parameter is narrow if only narrow products read it, unless `given` has its dtype.
//
//     h = embedding(table, ids)     float32, and so is the table
//     y = linear(h, weight)         bfloat16, and so is the weight
//     h + gelu(y)                   float32
//
// Side values keep their dtypes, and are cast where they meet a searched value.
absl::StatusOr<std::optional<Graph>> Retyped(const Graph& graph, const Trace& trace, DType compute,
                                             const DTypesByName& given, Runner& runner);

// Stores each parameter in the widest of the dtype of its use, `master` if it is trained, and what
// `least` has for it.
void ChooseStoredDTypes(DType master, const DTypesByName& least, Graph& graph);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_PRECISION_H_
