#include "server/fleet/worker_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/time/clock.h"
#include "core/base/status.h"
#include "core/runner/last_node.h"
#include "grpcpp/create_channel.h"
#include "server/rpc/exit_status.h"

namespace meshplan {
namespace {

// LibTorch is some hundred megabytes, which may be on a cold network disk.
constexpr absl::Duration kStartTimeout = absl::Minutes(2);

// With mode 0700, and short enough for the address of a socket.
absl::StatusOr<std::string> MakeSocketFolder() {
  const char* preferred = std::getenv("TMPDIR");
  for (const char* parent : {preferred, "/tmp"}) {
    if (parent == nullptr || parent[0] != '/' || std::strlen(parent) > 70) continue;
    std::string folder = absl::StrCat(parent, "/meshplan-XXXXXX");
    if (mkdtemp(folder.data()) != nullptr) return folder;
  }
  return absl::ErrnoToStatus(errno, "cannot make a folder for its socket");
}

std::vector<char*> NullTerminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (int i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

class WorkerProcess final : public Worker {
 public:
  explicit WorkerProcess(ProcessOptions options) : options_(std::move(options)) {}
  ~WorkerProcess() override;

  absl::Status Spawn();
  absl::Status AwaitReady();
  bool IsAlive() override;

 private:
  void Abandon() override;
  absl::Status ExplainLoss() override;
  std::string WhereItWas() const;

  const ProcessOptions options_;
  std::filesystem::path folder_;  // Holds the socket and the `LastNode`.
  pid_t pid_ = 0;                 // 0 unless there is a process to reap.
  int wait_status_ = 0;
};

WorkerProcess::~WorkerProcess() {
  Abandon();
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
}

absl::Status WorkerProcess::Spawn() {
  ASSIGN_OR_RETURN(folder_, MakeSocketFolder());
  std::vector<std::string> arguments = {options_.program,
                                        absl::StrCat("--listen=unix:", folder_.native(), "/socket"),
                                        absl::StrCat("--owner=", getpid()),
                                        absl::StrCat("--memory_bytes=", options_.memory_bytes),
                                        absl::StrCat("--device=", options_.device),
                                        absl::StrCat("--last_node=", folder_.native(), "/node")};
  // Fake tensors need no threads, whose stacks would count against the memory limit.
  std::vector<std::string> environment = {"OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"};
  // A scheduler's share of the machine's GPUs holds for the workers too.
  if (const char* gpus = std::getenv("CUDA_VISIBLE_DEVICES")) {
    environment.push_back(absl::StrCat("CUDA_VISIBLE_DEVICES=", gpus));
  }

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  // In a session of its own, Ctrl-C reaches only the front end, which lets jobs finish.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, options_.program.c_str(), &files, &attributes,
                  NullTerminated(arguments).data(), NullTerminated(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) return absl::ErrnoToStatus(error, "exec");
  pid_ = pid;
  return absl::OkStatus();
}

absl::Status WorkerProcess::AwaitReady() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  const absl::Time deadline = absl::Now() + kStartTimeout;
  while (IsAlive() && absl::Now() < deadline) {
    // A new channel each time, as one that failed to connect waits a second before it tries again.
    const absl::Status status =
        Connect(grpc::CreateCustomChannel(absl::StrCat("unix:", folder_.native(), "/socket"),
                                          grpc::InsecureChannelCredentials(), arguments),
                deadline);
    if (!absl::IsUnavailable(status)) return status;
    absl::SleepFor(kPollInterval);
  }
  return ExplainLoss();
}

bool WorkerProcess::IsAlive() {
  if (pid_ != 0 && waitpid(pid_, &wait_status_, WNOHANG) != 0) pid_ = 0;
  return pid_ != 0;
}

void WorkerProcess::Abandon() {
  if (!IsAlive()) return;
  kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), &wait_status_, 0);
}

absl::Status WorkerProcess::ExplainLoss() {
  // A dying process closes its socket a moment before it can be reaped.
  const absl::Time deadline = absl::Now() + absl::Seconds(2);
  while (IsAlive() && absl::Now() < deadline) absl::SleepFor(kPollInterval);
  if (IsAlive()) {
    Abandon();
    return absl::UnavailableError("it stopped answering");
  }
  if (WIFSIGNALED(wait_status_)) {
    const int signal = WTERMSIG(wait_status_);
    const std::string how = absl::StrCat("it died of signal ", signal, " (SIG",
                                         absl::NullSafeStringView(sigabbrev_np(signal)), ")");
    if (!absl::c_linear_search(kCrashSignals, signal)) return absl::UnavailableError(how);
    return absl::AbortedError(how + WhereItWas());
  }
  if (WEXITSTATUS(wait_status_) == EXIT_SUCCESS || WEXITSTATUS(wait_status_) == kKilledExitStatus) {
    return absl::UnavailableError("another process ended it");
  }
  if (WEXITSTATUS(wait_status_) == kOutOfMemoryExitStatus) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the worker reached its memory limit of ", options_.memory_bytes, " bytes"));
  }
  return absl::AbortedError(
      absl::StrCat("it exited with status ", WEXITSTATUS(wait_status_), WhereItWas()));
}

std::string WorkerProcess::WhereItWas() const {
  LastNode last{};
  std::ifstream(folder_ / "node", std::ios::binary)
      .read(reinterpret_cast<char*>(&last), sizeof last);
  last.name.back() = last.op.back() = '\0';
  if (last.op.front() == '\0') return " before its first node";
  return " at " + Mention({.name = last.name.data(), .op = last.op.data()});
}

}  // namespace

absl::StatusOr<std::unique_ptr<Worker>> SpawnWorker(const ProcessOptions& options) {
  auto process = std::make_unique<WorkerProcess>(options);
  absl::Status status = process->Spawn();
  if (status.ok()) status = process->AwaitReady();
  if (status.ok()) return process;
  return absl::UnavailableError(absl::StrCat(
      "cannot start the worker ", Quoted(options.program.native()), ": ", status.message()));
}

}  // namespace meshplan
