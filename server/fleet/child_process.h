// Starts the front end's child processes, which get nothing of it but what they are given.

#ifndef MESHPLAN_SERVER_FLEET_CHILD_PROCESS_H_
#define MESHPLAN_SERVER_FLEET_CHILD_PROCESS_H_

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace meshplan {

// Runs `command` in a session of its own, so that Ctrl-C reaches only the front end, which lets
// jobs finish. Of the environment it gets only the variables `inherited`. Its standard input and
// output are the descriptor `file`, or /dev/null if that is negative.
absl::StatusOr<pid_t> SpawnChild(std::vector<std::string> command,
                                 absl::Span<const char* const> inherited, int file = -1);

// Why a worker has ended, with the codes of `Worker::Run`. `place` ends the message of a crash.
absl::Status ExplainEnd(int wait_status, int64_t memory_bytes, std::string_view place = "");

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FLEET_CHILD_PROCESS_H_
