#include "core/planner/device_memory.h"

#include <algorithm>
#include <limits>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/graph/status.h"

namespace meshplan {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
// The CPU's allocator is not modelled, and the process needs memory of its own.
constexpr double kCpuBudgetShare = 0.9;
// Of a GPU's memory, for an error in the predicted reserved bytes.
constexpr double kMarginShare = 0.01;
// Reserved over live bytes in a typical plan that fills its device.
constexpr double kUsualOverhead = 1.06;
// A small job's overhead is mostly the last page of each of its pools.
constexpr int64_t kLeastOverheadBytes = 512 * kMebibyte;
constexpr int kMaxSearches = 6;

// NCCL's buffers grow with its channels, of which it opens few without NVLink.
int64_t NcclBytes(const Cluster& cluster, int communicators) {
  constexpr double kNvlinkBytesPerSecond = 100e9;
  if (cluster.devices() == 1) return 0;
  const bool has_nvlink = cluster.intra_node.bytes_per_second >= kNvlinkBytesPerSecond;
  return (2 + communicators) * (has_nvlink ? 512 : 128) * kMebibyte;
}

// One for all ranks, and one for each other set that the client runs collectives in.
int CommunicatorsOf(const Program& program) {
  std::set<Axes> sets;
  for (int axis = 0; axis < program.mesh.size(); ++axis) {
    if (program.mesh[axis] > 1) sets.insert({axis});
  }
  for (const ParameterGroup& group : program.groups) {
    sets.insert({group.storage.shard_axes, group.storage.replicate_axes});
  }
  sets.erase(Axes());
  return 1 + static_cast<int>(sets.size()) + (program.schedule.meshes > 1 ? 1 : 0);
}

// What the allocator can get.
int64_t AllocatorRoom(const Cluster& cluster, int communicators) {
  const Device& device = cluster.device;
  return static_cast<int64_t>(device.memory_bytes * (1 - kMarginShare)) - device.context_bytes -
         NcclBytes(cluster, communicators);
}

// A given budget often stands for a smaller or a shared device, so the allocator stays near it too.
// One beyond the device asks what would fit in another.
int64_t ReservedLimit(const PlanOptions& options, int64_t room) {
  if (!options.memory_budget) return room;
  const int64_t budget = *options.memory_budget;
  if (budget > room) return std::numeric_limits<int64_t>::max();
  return std::min(room, std::max<int64_t>(budget * kUsualOverhead, budget + kLeastOverheadBytes));
}

absl::Status AddReservedBytes(const Workload& workload, Plan& plan) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> by_mesh,
                   workload.runner().ReservedBytes(plan.program, workload.options().optimizer));
  plan.reserved_bytes = std::ranges::max(by_mesh);
  for (StageSummary& stage : plan.stages) stage.reserved_bytes = by_mesh[stage.mesh];
  return absl::OkStatus();
}

}  // namespace

int64_t DefaultBudget(const Cluster& cluster) {
  if (cluster.device.type == DeviceType::kCpu) return cluster.device.memory_bytes * kCpuBudgetShare;
  return std::max<int64_t>(AllocatorRoom(cluster, /*communicators=*/2) / kUsualOverhead, 1);
}

absl::StatusOr<Plan> FitDevice(const Workload& workload, int64_t budget,
                               absl::FunctionRef<absl::StatusOr<Plan>(int64_t budget)> search) {
  const PlanOptions& options = workload.options();
  ASSIGN_OR_RETURN(Plan best, search(budget));
  if (options.cluster.device.type == DeviceType::kCpu) return best;
  const auto room = [&](const Plan& plan) {
    return AllocatorRoom(options.cluster, CommunicatorsOf(plan.program));
  };
  const auto excess = [&](const Plan& plan) {
    return plan.reserved_bytes - ReservedLimit(options, room(plan));
  };
  RETURN_IF_ERROR(AddReservedBytes(workload, best));
  int64_t smaller = best.peak.total() - std::max<int64_t>(excess(best), 0);
  for (int searches = 1; excess(best) > 0 && !options.layout && searches < kMaxSearches;
       ++searches) {
    absl::StatusOr<Plan> next = search(std::max<int64_t>(smaller, 1));
    if (!next.ok()) break;
    RETURN_IF_ERROR(AddReservedBytes(workload, *next));
    // The holes of similar plans vary, so each miss takes a longer step.
    smaller = next->peak.total() - excess(*next) - searches * smaller / 200;
    if (excess(*next) < excess(best)) best = *std::move(next);
  }
  best.memory_budget = budget;
  if (best.reserved_bytes > room(best) &&
      best.peak.total() <= std::min(budget, options.cluster.device.memory_bytes)) {
    best.warnings.push_back(
        absl::StrFormat("the allocator would reserve %d bytes, and the device leaves it %d: the "
                        "job may slow down or run out of memory",
                        best.reserved_bytes, room(best)));
  }
  return best;
}

}  // namespace meshplan
