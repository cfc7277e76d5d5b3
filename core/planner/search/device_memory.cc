#include "core/planner/search/device_memory.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "core/base/tuning.h"
#include "core/cluster/parts.h"
#include "core/plan/infeasible.h"

namespace meshplan {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
// The CPU's allocator is not modelled, and the process needs memory of its own.
constexpr double kCpuBudgetShare = 0.9;
// Of a GPU's memory, for an error in the predicted reserved bytes.
constexpr double kMarginShare = 0.01;
// Reserved over live bytes in a typical plan that fills its device. A given budget often stands for
// a smaller or a shared device, so the allocator stays this near to it.
constexpr double kUsualOverhead = 1.06;
// A small job's overhead is mostly the last page of each of its pools.
constexpr int64_t kLeastOverheadBytes = 512 * kMebibyte;

// NCCL's buffers grow with its channels, of which it opens few without NVLink.
int64_t NcclBytes(const Cluster& cluster, int communicators) {
  constexpr double kNvlinkBytesPerSecond = 100e9;
  if (cluster.devices() == 1) return 0;
  const bool has_nvlink = cluster.intra_node.bytes_per_second >= kNvlinkBytesPerSecond;
  return (has_nvlink ? 512 : 128) * kMebibyte * (2 + communicators);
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
  for (const Graph& graph : program.graphs) {
    for (const Node& node : graph.nodes) {
      if (node.collective && node.collective->size > 1) sets.insert(node.collective->axes);
    }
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

// What a mesh's allocator reserves, and what it can get.
struct Fill {
  int64_t reserved_bytes = 0, room_bytes = 0;
};

Fill Fullest(const Cluster& cluster, const Plan& plan) {
  const int64_t size = DevicesOf(plan.program.mesh);
  const auto fill = [&](int mesh, int64_t reserved_bytes) {
    Cluster own = cluster;
    own.device = RanksOf(cluster, mesh * size, size).device;
    return Fill{reserved_bytes,
                AllocatorRoom(own, CommunicatorsOf(plan.program)) - plan.cudnn_bytes};
  };
  std::vector<Fill> fills;
  if (plan.stages.empty()) fills.push_back(fill(0, plan.reserved_bytes));
  for (const StageSummary& stage : plan.stages)
    fills.push_back(fill(stage.mesh, stage.reserved_bytes));
  return std::ranges::max(fills, {},
                          [](const Fill& each) { return each.reserved_bytes - each.room_bytes; });
}

// By how much the plan reserves more than it should. It may be negative.
int64_t ExcessBytes(const PlanOptions& options, const Plan& plan) {
  const auto [reserved, room] = Fullest(options.cluster, plan);
  const std::optional<int64_t> budget = options.memory_budget;
  if (!budget) return reserved - room;
  if (*budget > room + plan.cudnn_bytes) return 0;  // It asks what would fit in another device.
  const int64_t near = std::max<int64_t>(*budget * kUsualOverhead, *budget + kLeastOverheadBytes);
  return std::max(reserved - room, plan.reserved_bytes + plan.cudnn_bytes - near);
}

absl::StatusOr<Plan> WithReservation(const Workload& workload, absl::StatusOr<Plan> plan) {
  RETURN_IF_ERROR(plan.status());
  ASSIGN_OR_RETURN(const std::vector<Reservation> by_mesh,
                   workload.runner().ReserveProgram(plan->program, workload.options().optimizer));
  for (const auto& [reserved_bytes, main_pool_bytes] : by_mesh) {
    plan->reserved_bytes = std::max(plan->reserved_bytes, reserved_bytes);
    plan->main_pool_bytes.push_back(main_pool_bytes);
  }
  for (StageSummary& stage : plan->stages)
    stage.reserved_bytes = by_mesh[stage.mesh].reserved_bytes;
  return plan;
}

}  // namespace

int64_t DefaultBudget(const Cluster& cluster) {
  if (cluster.device.type == DeviceType::kCpu) return cluster.device.memory_bytes * kCpuBudgetShare;
  return std::max<int64_t>(AllocatorRoom(cluster, /*communicators=*/2) / kUsualOverhead, 1);
}

absl::StatusOr<Plan> FitDevice(const Workload& workload, int64_t budget,
                               absl::FunctionRef<absl::StatusOr<Plan>(int64_t budget)> search) {
  const PlanOptions& options = workload.options();
  if (options.cluster.device.type == DeviceType::kCpu) return search(budget);
  const auto excess = [&](const Plan& plan) { return ExcessBytes(options, plan); };
  const auto peak = [&](const Plan& plan) { return workload.BudgetFor(plan, plan.program.mesh); };
  ASSIGN_OR_RETURN(Plan best, WithReservation(workload, search(budget)));
  const auto below = [&](const Plan& plan, int misses) -> int64_t {
    return peak(plan) * (1 - kTuning.device_step_share * misses) - excess(plan);
  };
  int64_t smaller = below(best, 1);
  for (int count = 1; excess(best) > 0 && !options.layout && count < kTuning.max_device_searches;
       ++count) {
    absl::StatusOr<Plan> next = WithReservation(workload, search(std::max<int64_t>(smaller, 1)));
    if (const std::optional<int64_t> least = MinMemoryBudget(next.status())) {
      if (*least < peak(best)) next = WithReservation(workload, search(*least));
      count = kTuning.max_device_searches;
    }
    if (!next.ok()) break;
    smaller = below(*next, count + 1);
    if (excess(*next) < excess(best)) best = *std::move(next);
  }
  best.memory_budget = budget;
  const auto [reserved, room] = Fullest(options.cluster, best);
  if (reserved > room && peak(best) <= std::min(budget, options.cluster.device.memory_bytes)) {
    best.warnings.push_back(
        absl::StrFormat("the allocator would reserve %d bytes, and the device leaves it %d: the "
                        "job may slow down or run out of memory",
                        reserved, room));
  }
  return best;
}

}  // namespace meshplan
