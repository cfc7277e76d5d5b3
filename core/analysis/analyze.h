#ifndef MESHPLAN_CORE_ANALYSIS_ANALYZE_H_
#define MESHPLAN_CORE_ANALYSIS_ANALYZE_H_

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/meta_info.h"
#include "core/graph/runner.h"

namespace meshplan {

// Traces a valid graph, and gives the MetaInfo of each node and their totals.
absl::StatusOr<Analysis> Analyze(const Graph& graph, Runner& runner);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_ANALYZE_H_
