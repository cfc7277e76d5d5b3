#ifndef MESHPLAN_TESTS_DEVICES_SAMPLES_H_
#define MESHPLAN_TESTS_DEVICES_SAMPLES_H_

#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace meshplan {

// Calls of the operators whose kernels, and so whose saved tensors, differ between devices. The
// name of each one's node says what it is.
std::vector<Graph> SampleCalls();

// What a call saved: its name, the operands and outputs among them, and the other bytes, with tabs
// between. A line of a fixture starts with this.
std::string SavedColumns(const Graph& call, const std::vector<ValueId>& saved, int64_t other_bytes);

}  // namespace meshplan

#endif  // MESHPLAN_TESTS_DEVICES_SAMPLES_H_
