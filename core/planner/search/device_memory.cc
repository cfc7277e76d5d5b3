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
#include "core/planner/joint/arrangement_planner.h"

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

  int64_t excess_bytes() const { return reserved_bytes - room_bytes; }
};

// The result of one search.
struct Attempt {
  int64_t budget = 0;
  Finding finding;
  Rehearsal rehearsal;
  Fill fullest;
  // By mesh: how much more it reserves than it should. That may be negative.
  std::vector<int64_t> excesses = {0};

  int64_t excess_bytes() const { return std::ranges::max(excesses); }
  int64_t peak_bytes() const { return finding.winner.peak_bytes(); }
  double seconds() const { return finding.winner.seconds(); }
};

// What is kept of an attempt that has reserved too much.
struct Miss {
  int64_t peak_bytes = 0;
  double seconds = 0;
};

// Large holes belong to large tensors, so a smaller budget can end them along with an arrangement.
bool HasOvershot(const Attempt& attempt, const Miss& miss) {
  return -attempt.excess_bytes() > kTuning.much_unused_memory * miss.peak_bytes &&
         attempt.seconds() > miss.seconds * (1 + kTuning.equal_time_share);
}

void CountExcess(const PlanOptions& options, Attempt& attempt) {
  const auto& [program, replay] = attempt.rehearsal;
  if (replay.reservations.empty()) return;
  const int64_t size = DevicesOf(program.mesh),
                cudnn = attempt.finding.winner.replayed->cudnn_bytes;
  const int communicators = CommunicatorsOf(program);
  std::vector<Fill> fills;
  for (Cluster own = options.cluster; const Reservation& reservation : replay.reservations) {
    own.device = RanksOf(options.cluster, std::ssize(fills) * size, size).device;
    fills.push_back({reservation.reserved_bytes, AllocatorRoom(own, communicators) - cudnn});
  }
  attempt.fullest = std::ranges::max(fills, {}, &Fill::excess_bytes);
  const std::optional<int64_t> budget = options.memory_budget;
  // A larger budget asks what would fit in another device.
  if (budget > attempt.fullest.room_bytes + cudnn) return;
  attempt.excesses.clear();
  for (Fill fill : fills) {
    if (budget) {
      const int64_t near =
          std::max<int64_t>(*budget * kUsualOverhead, *budget + kLeastOverheadBytes);
      fill.room_bytes = std::min(fill.room_bytes, near - cudnn);
    }
    attempt.excesses.push_back(fill.excess_bytes());
  }
}

// What is likely to fit after so many misses. A mesh that fits keeps what it has, and half its
// room.
Budget Below(const Attempt& missed, int misses) {
  const auto less = [&](int64_t peak, int64_t excess) -> int64_t {
    return peak * (1 - kTuning.device_step_share * misses) - excess;
  };
  Budget below{std::max<int64_t>(less(missed.peak_bytes(), missed.excess_bytes()), 1)};
  if (missed.excesses.size() == 1) return below;
  const Candidate& winner = missed.finding.winner;
  below.spare_bytes = winner.approach.spare_bytes;
  below.spare_bytes.resize(missed.excesses.size());
  for (size_t mesh = 0; int64_t needed : winner.planner->NeededBytes(winner)) {
    const int64_t excess = missed.excesses[mesh];
    const int64_t own = excess > 0
                            ? less(needed, excess)
                            : std::max(std::min(less(needed, excess / 2), missed.budget), needed);
    below.spare_bytes[mesh++] += own - below.bytes;
  }
  return below;
}

Plan PlanOf(Attempt attempt) {
  const auto& [winner, layout, gains, runners_up, warnings] = attempt.finding;
  Plan plan = winner.planner->MakePlan(winner, std::move(attempt.rehearsal), attempt.budget);
  plan.layout = layout;
  plan.runners_up = runners_up;
  plan.gains.insert(plan.gains.end(), gains.begin(), gains.end());
  plan.warnings.insert(plan.warnings.end(), warnings.begin(), warnings.end());
  return plan;
}

}  // namespace

int64_t DefaultBudget(const Cluster& cluster) {
  if (cluster.device.type == DeviceType::kCpu) return cluster.device.memory_bytes * kCpuBudgetShare;
  return std::max<int64_t>(AllocatorRoom(cluster, /*communicators=*/2) / kUsualOverhead, 1);
}

absl::StatusOr<Plan> FitDevice(const Workload& workload, int64_t budget,
                               absl::FunctionRef<absl::StatusOr<Finding>(const Budget&)> search) {
  const PlanOptions& options = workload.options();
  const auto attempt = [&](const Budget& limit) -> absl::StatusOr<Attempt> {
    ASSIGN_OR_RETURN(Finding finding, search(limit));
    ASSIGN_OR_RETURN(Rehearsal rehearsal, finding.winner.planner->Rehearse(finding.winner));
    Attempt result{limit.bytes, std::move(finding), std::move(rehearsal)};
    CountExcess(options, result);
    return result;
  };
  ASSIGN_OR_RETURN(Attempt best, attempt({budget}));
  Budget smaller = Below(best, 1);
  std::optional<Miss> miss;
  for (int count = 1;
       best.excess_bytes() > 0 && !options.layout && count < kTuning.max_device_searches; ++count) {
    absl::StatusOr<Attempt> next = attempt(smaller);
    if (const std::optional<int64_t> least = MinMemoryBudget(next.status())) {
      if (*least < best.peak_bytes()) next = attempt({*least});
      count = kTuning.max_device_searches;
    }
    if (!next.ok()) break;
    smaller = Below(*next, count + 1);
    if (next->excess_bytes() >= best.excess_bytes()) continue;
    miss = {best.peak_bytes(), best.seconds()};
    best = *std::move(next);
  }
  if (miss && HasOvershot(best, *miss)) {
    absl::StatusOr<Attempt> next = attempt({(best.budget + miss->peak_bytes) / 2});
    if (next.ok() && next->excess_bytes() <= 0 && CanBeat(next->seconds(), best.finding.winner))
      best = *std::move(next);
  }
  const auto [reserved, room] = best.fullest;
  if (reserved > room &&
      best.peak_bytes() <= std::min(budget, options.cluster.device.memory_bytes)) {
    best.finding.warnings.push_back(
        absl::StrFormat("the allocator would reserve %d bytes, and the device leaves it %d: the "
                        "job may slow down or run out of memory",
                        reserved, room));
  }
  Plan plan = PlanOf(std::move(best));
  plan.memory_budget = budget;
  return plan;
}

}  // namespace meshplan
