#include "server/fleet/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "server/rpc/exit_status.h"

namespace meshplan {
namespace {

std::vector<char*> NullTerminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (int i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

}  // namespace

absl::StatusOr<pid_t> SpawnChild(std::vector<std::string> command,
                                 absl::Span<const char* const> inherited, int file) {
  // Fake tensors need no threads, whose stacks would count against the memory limit.
  std::vector<std::string> environment = {"OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"};
  for (const char* name : inherited) {
    if (const char* value = std::getenv(name))
      environment.push_back(absl::StrCat(name, "=", value));
  }
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO}) {
    file < 0 ? posix_spawn_file_actions_addopen(&files, standard, "/dev/null", O_RDWR, 0)
             : posix_spawn_file_actions_adddup2(&files, file, standard);
  }
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, command.front().c_str(), &files, &attributes,
                   NullTerminated(command).data(), NullTerminated(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) return absl::ErrnoToStatus(error, "exec");
  return pid;
}

absl::Status ExplainEnd(int wait_status, int64_t memory_bytes, std::string_view place) {
  if (WIFSIGNALED(wait_status)) {
    const int signal = WTERMSIG(wait_status);
    const std::string how = absl::StrCat("it died of signal ", signal, " (SIG",
                                         absl::NullSafeStringView(sigabbrev_np(signal)), ")");
    if (!absl::c_linear_search(kCrashSignals, signal)) return absl::UnavailableError(how);
    return absl::AbortedError(absl::StrCat(how, place));
  }
  const int status = WEXITSTATUS(wait_status);
  if (status == EXIT_SUCCESS || status == kKilledExitStatus) {
    return absl::UnavailableError("another process ended it");
  }
  if (status == kOutOfMemoryExitStatus) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the worker reached its memory limit of ", memory_bytes, " bytes"));
  }
  return absl::AbortedError(absl::StrCat("it exited with status ", status, place));
}

}  // namespace meshplan
