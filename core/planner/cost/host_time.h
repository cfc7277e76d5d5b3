// The host's side of a step: the calls by which Python and PyTorch queue work on a GPU.
//
// The host and the device each have a clock. The host runs ahead while it can, and the device waits
// whenever it has finished all that was queued:
//
//     host     aaaabbbbbbbbcc
//     device    aa......bbbccccccccc        "." is a wait for the host
//
// The host's work is counted in calls, each of which is as long as one elementwise operator with
// its share of views and autograd. `Device::host_call_seconds` turns them into time. On the CPU the
// host is the device, so its calls take no time of their own.
#ifndef MESHPLAN_CORE_PLANNER_COST_HOST_TIME_H_
#define MESHPLAN_CORE_PLANNER_COST_HOST_TIME_H_

#include "absl/types/span.h"
#include "core/cluster/cluster.h"
#include "core/planner/cost/parameter_costs.h"
#include "core/runner/replay.h"
#include "core/runner/work.h"

namespace meshplan {

struct HostWork {
  double calls = 0;
  double launches = 0;  // The kernels, copies, fills and collectives that it queues.

  HostWork& operator+=(const HostWork& other);
  HostWork operator+(const HostWork& other) const { return HostWork(*this) += other; }
  HostWork operator-(const HostWork& other) const { return *this + other * -1; }
  HostWork operator*(double times) const { return {calls * times, launches * times}; }
  double SecondsOn(const Device& device) const;
};

HostWork HostWorkOf(const Kernel& kernel);
HostWork HostWorkOf(const Work& work);
HostWork HostWorkOfCollective();

// Of doing `plain` again in a checkpoint region, with what the region's hooks add to the first run.
HostWork HostWorkOfRecompute(const HostWork& plain, size_t kept_nodes);

// To take one micro-batch through one stage and back, with its sends and receives.
HostWork HostWorkOfPipelineStage();

// What so many deferred gradients add to each of a micro-batch's three passes.
HostWork HostWorkOfDeferring(size_t gradients);

// To send so many storages to the host and back.
HostWork HostWorkOfOffload(double storages);

// What parameters need beside the kernels that read them, in one micro-batch.
struct ParameterHostWork {
  HostWork forward, backward;
  HostWork regather;  // For a recomputation that finds them sharded.
};

// Where a micro-batch stands in its step. The only one is both.
struct MicroBatchPlace {
  bool is_first = true, is_last = true;
};

// `members` are stored alike: they are one group, or a parameter that has none.
ParameterHostWork HostWorkOfParameters(absl::Span<const ParameterUse> members,
                                       const Storage& storage, MicroBatchPlace place,
                                       const Mesh& mesh);

// With `is_distributed`, the parameters are DTensors.
HostWork HostWorkOfUpdate(absl::Span<const TrainedShard> shards, Optimizer optimizer,
                          bool is_distributed);

// A stretch of a step on both clocks, in seconds from a start at which nothing is queued.
struct Clocks {
  double host = 0;
  double busy = 0;    // How long the device works.
  double finish = 0;  // When it is done. At least each of the two others.

  // Work that is spread evenly over the host's calls.
  static Clocks Of(double host, double busy);

  Clocks Then(const Clocks& next) const;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_HOST_TIME_H_
