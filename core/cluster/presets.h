// The devices that requests can name, as data: a row for each, with the links of a usual server.
//
// A name is the words of the model as its driver gives them, and then the memory: "a100-pcie-80gb".
// Detection relies on that. Each cluster here has one device.
#ifndef MESHPLAN_CORE_CLUSTER_PRESETS_H_
#define MESHPLAN_CORE_CLUSTER_PRESETS_H_

#include <string_view>
#include <vector>

#include "core/cluster/cluster.h"

namespace meshplan {

const std::vector<Cluster>& Presets();

// It must exist. `PresetCluster` reads a name that a user has typed.
const Cluster& PresetNamed(std::string_view name);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_PRESETS_H_
