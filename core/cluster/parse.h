// Clusters and devices by the names that users type and that drivers report.

#ifndef MESHPLAN_CORE_CLUSTER_PARSE_H_
#define MESHPLAN_CORE_CLUSTER_PARSE_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/cluster/cluster.h"

namespace meshplan {

// One device of a preset such as "h100-80gb", with its links. Errors here and below name the
// request's field.
absl::StatusOr<Cluster> PresetCluster(std::string_view field, std::string_view name);
absl::StatusOr<Device> PresetDevice(std::string_view name);

// The preset for a GPU that its driver calls `hardware`, such as "NVIDIA H100 80GB HBM3".
std::optional<std::string> PresetFor(std::string_view hardware, int64_t memory_bytes);

// Reads "PRESET:NODESxDEVICES", such as "h100-80gb:8x8", or several joined by "+".
absl::StatusOr<Cluster> ParseCluster(std::string_view text);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_PARSE_H_
