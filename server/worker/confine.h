#ifndef MESHPLAN_SERVER_WORKER_CONFINE_H_
#define MESHPLAN_SERVER_WORKER_CONFINE_H_

#include <cstdint>
#include <string>

namespace meshplan {

// Forbids core dumps, limits this process's data, and makes its end tell the front end its cause.
// If there is a path, `LastNode` is kept in a new file there.
void Confine(uint64_t memory_bytes, const std::string& last_node_path);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_WORKER_CONFINE_H_
