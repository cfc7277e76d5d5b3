// The exit statuses by which a worker tells its front end why it ended.

#ifndef MESHPLAN_SERVER_RPC_EXIT_STATUS_H_
#define MESHPLAN_SERVER_RPC_EXIT_STATUS_H_

#include <csignal>

namespace meshplan {

// How a worker says that it reached its memory limit: it may have no memory left for an answer.
inline constexpr int kOutOfMemoryExitStatus = 75;

inline constexpr int kCrashSignals[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};

// How it says that one of those came from another process.
inline constexpr int kKilledExitStatus = 76;

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_RPC_EXIT_STATUS_H_
