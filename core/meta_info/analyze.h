// The answer to `Analyze`: what each node of a graph computes and keeps on one device.
// docs/numbers.md defines the figures.

#ifndef MESHPLAN_CORE_META_INFO_ANALYZE_H_
#define MESHPLAN_CORE_META_INFO_ANALYZE_H_

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/runner/meta_info.h"
#include "core/runner/runner.h"

namespace meshplan {

// Traces a valid graph, and gives the MetaInfo of each node and their totals.
absl::StatusOr<Analysis> Analyze(const Graph& graph, Runner& runner);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_META_INFO_ANALYZE_H_
