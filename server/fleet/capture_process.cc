#include "server/fleet/capture_process.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "core/base/status.h"
#include "google/rpc/status.pb.h"
#include "server/fleet/child_process.h"

namespace meshplan {
namespace {

constexpr int kRefusedExitStatus = 2;  // It has written a google.rpc.Status in place of a graph.

absl::Status CannotCapture(const ProcessOptions& options, std::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrCat("this server cannot capture, so send a graph: its --python, ",
                   Quoted(options.python), ", ", why));
}

// The process's wait status. It is killed if the dispatch is cancelled or takes too long.
absl::StatusOr<int> Await(pid_t pid, const Dispatch& dispatch, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  int wait_status = 0;
  while (waitpid(pid, &wait_status, WNOHANG) == 0) {
    if (dispatch.is_cancelled || absl::Now() >= deadline) {
      kill(pid, SIGKILL);
      waitpid(pid, nullptr, 0);
      if (dispatch.is_cancelled) return absl::CancelledError("the call was cancelled");
      return absl::DeadlineExceededError(
          absl::StrCat("the worker was stopped after ", absl::FormatDuration(timeout)));
    }
    absl::SleepFor(absl::Milliseconds(20));
  }
  return wait_status;
}

}  // namespace

absl::StatusOr<worker::Result> RunCapture(const ProcessOptions& options, const Dispatch& dispatch,
                                          absl::Duration overrun) {
  // The worker reads the request from this file, and writes its answer after it.
  const int file = memfd_create("capture", MFD_CLOEXEC);
  const absl::Cleanup close_file = [file] { close(file); };
  if (file < 0 || !dispatch.job.capture().SerializeToFileDescriptor(file)) {
    return absl::ErrnoToStatus(errno, "cannot pass the configuration on");
  }
  const off_t end_of_request = lseek(file, 0, SEEK_CUR);
  lseek(file, 0, SEEK_SET);
  const absl::StatusOr<pid_t> pid =
      SpawnChild({options.python, "-P", "-m", "meshplan._capture.worker", absl::StrCat(getpid()),
                  absl::StrCat(options.memory_bytes)},
                 {"PATH", "PYTHONPATH", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "TMPDIR"}, file);
  if (!pid.ok()) return CannotCapture(options, "does not start");
  ASSIGN_OR_RETURN(const int end, Await(*pid, dispatch, dispatch.time_limit + overrun));

  lseek(file, end_of_request, SEEK_SET);
  const int exit_status = WIFEXITED(end) ? WEXITSTATUS(end) : -1;
  if (worker::Result result;
      exit_status == EXIT_SUCCESS && result.mutable_graph()->ParseFromFileDescriptor(file)) {
    return result;
  }
  if (google::rpc::Status refusal; exit_status == kRefusedExitStatus &&
                                   refusal.ParseFromFileDescriptor(file) && refusal.code() != 0) {
    return absl::Status(static_cast<absl::StatusCode>(refusal.code()), refusal.message());
  }
  if (exit_status == EXIT_FAILURE) return CannotCapture(options, "fails, and the log says why");
  return ExplainEnd(end, options.memory_bytes);
}

}  // namespace meshplan
