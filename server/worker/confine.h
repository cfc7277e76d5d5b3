// The limits that a worker sets on its own process before it runs a graph.

#ifndef MESHPLAN_SERVER_WORKER_CONFINE_H_
#define MESHPLAN_SERVER_WORKER_CONFINE_H_

#include <cstdint>
#include <string>

#include "core/runner/last_node.h"

namespace meshplan {

// Forbids core dumps, limits this process's data, and makes its end tell the front end its cause.
// If there is a path, it returns a `LastNode` in a new file there, or else null.
LastNode* Confine(uint64_t memory_bytes, const std::string& last_node_path);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_WORKER_CONFINE_H_
