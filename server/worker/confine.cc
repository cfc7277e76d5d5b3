#include "server/worker/confine.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <new>

#include "server/rpc/exit_status.h"

namespace meshplan {
namespace {

LastNode* mapped_node = nullptr;

void LowerLimit(int resource, rlim_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = limit.rlim_max = std::min(value, limit.rlim_cur);
  setrlimit(resource, &limit);
}

void OnCrashSignal(int signal, siginfo_t* info, void*) {
  if (info->si_code <= 0 && info->si_pid != getpid()) std::_Exit(kKilledExitStatus);
  if (mapped_node != nullptr && LastNode::kept == nullptr) *mapped_node = {};  // Another thread's.
  raise(signal);
}

// Without the file, a crash only lacks its node.
void KeepLastNode(const std::string& path) {
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) return;
  // On a full disk, a write through the mapping would be a crash itself.
  if (const LastNode none{}; write(file, &none, sizeof none) == sizeof none) {
    void* const memory = mmap(nullptr, sizeof none, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory != MAP_FAILED) mapped_node = new (memory) LastNode{};
  }
  close(file);
}

}  // namespace

LastNode* Confine(uint64_t memory_bytes, const std::string& last_node_path) {
  LowerLimit(RLIMIT_CORE, 0);
  LowerLimit(RLIMIT_DATA, memory_bytes);
  std::set_new_handler([] { std::_Exit(kOutOfMemoryExitStatus); });
  struct sigaction action{};
  action.sa_sigaction = OnCrashSignal;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND;
  for (const int signal : kCrashSignals) sigaction(signal, &action, nullptr);
  if (!last_node_path.empty()) KeepLastNode(last_node_path);
  return mapped_node;
}

}  // namespace meshplan
