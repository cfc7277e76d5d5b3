// The name and the operator of the node that a thread began to run last, each ended by NUL. A
// worker keeps it in a mapped file, so that it can be read after a crash.

#ifndef MESHPLAN_CORE_RUNNER_LAST_NODE_H_
#define MESHPLAN_CORE_RUNNER_LAST_NODE_H_

#include <array>

#include "core/graph/graph.h"

namespace meshplan {

struct LastNode {
  std::array<char, 256> name, op;

  void Set(const Node& node) {
    name[node.name.copy(name.data(), name.size() - 1)] = '\0';
    op[node.op.copy(op.data(), op.size() - 1)] = '\0';
  }

  // Only one thread at a time may have it.
  static inline thread_local LastNode* kept = nullptr;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RUNNER_LAST_NODE_H_
