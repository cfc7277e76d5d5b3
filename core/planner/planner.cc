#include "core/planner/planner.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/graph/status.h"
#include "core/graph/validate.h"
#include "core/planner/layout_tape.h"
#include "core/planner/mesh_planner.h"
#include "core/planner/pins.h"

namespace meshplan {
namespace {

using Candidate = MeshPlanner::Candidate;

// The rest of a device's memory is headroom for the allocator, kernels and communication.
constexpr double kDefaultBudgetShare = 0.9;
constexpr int kMaxSearchedAxes = 3;  // The search's work grows exponentially with them.
constexpr int kMaxDescents = 32;
constexpr std::string_view kMinBudgetPayload = "meshplan/min_memory_budget";

// One axis, then each way to put a second one inside the nodes.
std::vector<Mesh> Meshes(const PlanOptions& options) {
  if (!options.mesh.empty()) return {options.mesh};
  const auto devices = static_cast<int>(options.cluster.devices());
  std::vector<Mesh> meshes = {{devices}};
  for (int inner = options.cluster.devices_per_node; inner > 1; --inner) {
    if (options.cluster.devices_per_node % inner == 0 && inner < devices) {
      meshes.push_back({devices / inner, inner});
    }
  }
  return meshes;
}

absl::Status Infeasible(const PlanOptions& options, int64_t budget, int64_t smallest) {
  std::string message =
      absl::StrFormat("no plan fits in %d bytes; the smallest memory_budget that fits is %d bytes",
                      budget, smallest);
  if (!options.pins.empty()) {
    absl::StrAppend(&message, ", with the pins ",
                    absl::StrJoin(options.pins, ", ", [](std::string* out, const Pin& pin) {
                      out->append(Quoted(pin.pattern));
                    }));
  }
  absl::Status status = absl::FailedPreconditionError(message);
  status.SetPayload(kMinBudgetPayload, absl::Cord(absl::StrCat(smallest)));
  return status;
}

// The search over meshes.
class Planner {
 public:
  Planner(const Model& model, const Pins& pins, const PlanOptions& options, Runner& runner,
          Deadline& deadline)
      : model_(model), pins_(pins), options_(options), runner_(runner), deadline_(deadline) {}

  // The fastest within the budget. If there is none, the smallest, unless time has run out.
  absl::StatusOr<std::optional<Candidate>> Best(int64_t budget, const SearchObserver& observe) {
    ASSIGN_OR_RETURN(std::optional<Candidate> best, Jointly(budget, observe));
    if (best) {
      RETURN_IF_ERROR(best->planner->Refine(budget, deadline_, best));
      return best;
    }
    if (deadline_.Check()) return std::nullopt;
    // Only free regions can still meet the budget. They are not tried below the smallest, so that
    // it is the very limit of what is refused.
    ASSIGN_OR_RETURN(best, Smallest(budget));
    if (best->peak_bytes() > budget) return best;
    for (MeshPlanner& planner : planners_) {
      std::optional<Candidate> found;
      RETURN_IF_ERROR(planner.Refine(budget, deadline_, found));
      if (found && found->seconds() < best->seconds()) best = std::move(found);
    }
    return best;
  }

 private:
  // By the joint search, on each mesh.
  absl::StatusOr<std::optional<Candidate>> Jointly(int64_t budget, const SearchObserver& observe) {
    std::optional<Candidate> best;
    for (size_t i = 0; i < meshes_.size() && !deadline_.Check(); ++i) {
      if (i == planners_.size()) {
        const Timing timing(options_.cluster, meshes_[i]);
        ASSIGN_OR_RETURN(Space space,
                         MakeSpace(model_, pins_, options_.optimizer, timing, runner_));
        planners_.emplace_back(model_, pins_, std::move(space), options_.optimizer, timing,
                               runner_);
      }
      RETURN_IF_ERROR(planners_[i].Improve(budget, deadline_, best));
      if (observe && best) observe({best->seconds(), best->planner->Gap(*best, best->bound)});
    }
    return best;
  }

  // It descends by the same steps for every budget, and stops at the first that meets it. Else it
  // ends so small that `Jointly` finds nothing for one byte less.
  absl::StatusOr<Candidate> Smallest(int64_t budget) {
    std::optional<Candidate> smallest;
    int64_t host_bytes = std::numeric_limits<int64_t>::max();
    for (MeshPlanner& planner : planners_) {
      ASSIGN_OR_RETURN(Candidate candidate, planner.Smallest());
      host_bytes = std::min(host_bytes, candidate.replayed->host_bytes);
      if (candidate.replayed->host_bytes > HostBudget(options_.cluster)) continue;
      if (!smallest || candidate.peak_bytes() < smallest->peak_bytes()) smallest = candidate;
    }
    if (!smallest) {
      return Invalid("the pins offload at least ", host_bytes,
                     " bytes from each device, but host_memory has ", HostBudget(options_.cluster),
                     " for each");
    }
    // Half the time is left, so that a refusal comes in time, and so does the plan that it names.
    for (int descent = 0; descent < kMaxDescents && !deadline_.IsHalfGone(); ++descent) {
      const int64_t peak = smallest->peak_bytes();
      if (peak <= budget) break;
      std::optional<Candidate> other;
      RETURN_IF_ERROR(smallest->planner->Refine(peak - peak / 50 - 1, deadline_, other));
      if (!other) break;
      smallest = std::move(other);
    }
    // `Jointly` uses up its budget, so the steps down start long. It is not quite monotonic, so
    // the last step asks for the peak itself.
    for (int descent = 0, step = 0; descent < kMaxDescents && step < 4; ++descent) {
      const int64_t peak = smallest->peak_bytes();
      if (peak <= budget) break;
      const int64_t steps[] = {peak / 50, peak / 500, 1, 0};
      ASSIGN_OR_RETURN(std::optional<Candidate> other, Jointly(peak - steps[step], {}));
      if (other && other->peak_bytes() < peak) {
        smallest = std::move(other);
        step = std::min(step, 2);
      } else {
        ++step;
      }
    }
    return *std::move(smallest);
  }

  const Model& model_;
  const Pins& pins_;
  const PlanOptions& options_;
  Runner& runner_;
  Deadline& deadline_;
  const std::vector<Mesh> meshes_ = Meshes(options_);
  std::deque<MeshPlanner> planners_;  // Candidates point to them.
};

}  // namespace

absl::Status ValidateOptions(const PlanOptions& options) {
  RETURN_IF_ERROR(ValidateCluster(options.cluster));
  if (!options.mesh.empty()) RETURN_IF_ERROR(ValidateMesh(options.mesh, options.cluster));
  RETURN_IF_ERROR(CheckLimit("the number of mesh axes larger than 1",
                             std::ranges::count_if(options.mesh, [](int size) { return size > 1; }),
                             kMaxSearchedAxes));
  if (options.memory_budget.value_or(1) < 1) {
    return Invalid("memory_budget is ", *options.memory_budget, " bytes, but must be positive");
  }
  return ValidatePins(options);
}

absl::StatusOr<Plan> MakePlan(const Graph& graph, const PlanOptions& options, Runner& runner,
                              const SearchObserver& observe) {
  Deadline deadline(options.time_limit);
  RETURN_IF_ERROR(ValidateOptions(options));
  ASSIGN_OR_RETURN(const Model model, BuildModel(graph, runner));
  ASSIGN_OR_RETURN(const Pins pins, ResolvePins(options, model));
  const int64_t memory = options.cluster.device.memory_bytes;
  const int64_t budget =
      options.memory_budget.value_or(static_cast<int64_t>(memory * kDefaultBudgetShare));

  if (observe) observe({});
  Planner planner(model, pins, options, runner, deadline);
  ASSIGN_OR_RETURN(const std::optional<Candidate> best, planner.Best(budget, observe));
  if (!best || best->peak_bytes() > budget) {
    if (!deadline.passed()) return Infeasible(options, budget, best->peak_bytes());
    return absl::DeadlineExceededError(
        "time_limit passed before the search found a plan that fits");
  }

  Plan plan = best->planner->MakePlan(*best, budget);
  plan.cut_short = deadline.passed();
  if (plan.cut_short) plan.warnings.emplace_back("the time limit cut the search short");
  if (plan.peak.total() > memory) {
    plan.warnings.emplace_back(
        "the peak is within the given budget, but above the device's memory");
  }
  return plan;
}

std::optional<int64_t> MinMemoryBudget(const absl::Status& status) {
  const std::optional<absl::Cord> payload = status.GetPayload(kMinBudgetPayload);
  int64_t budget = 0;
  if (payload && absl::SimpleAtoi(std::string(*payload), &budget)) return budget;
  return std::nullopt;
}

}  // namespace meshplan
