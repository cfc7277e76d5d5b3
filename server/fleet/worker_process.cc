#include "server/fleet/worker_process.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "core/base/status.h"
#include "core/runner/last_node.h"
#include "grpcpp/create_channel.h"
#include "server/fleet/child_process.h"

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
  // A scheduler's share of the machine's GPUs holds for the workers too.
  ASSIGN_OR_RETURN(pid_, SpawnChild(std::move(arguments), {"CUDA_VISIBLE_DEVICES"}));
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
  return ExplainEnd(wait_status_, options_.memory_bytes, WhereItWas());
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
