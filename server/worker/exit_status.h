#ifndef MESHPLAN_SERVER_WORKER_EXIT_STATUS_H_
#define MESHPLAN_SERVER_WORKER_EXIT_STATUS_H_

namespace meshplan {

// How a worker says that it reached its memory limit: it may have no memory left for an answer.
inline constexpr int kOutOfMemoryExitStatus = 75;

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_WORKER_EXIT_STATUS_H_
