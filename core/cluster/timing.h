// The time model: how many seconds kernels, collectives and copies keep one device busy. It knows
// what overlaps within one piece of work. core/planner/cost puts the pieces together.

#ifndef MESHPLAN_CORE_CLUSTER_TIMING_H_
#define MESHPLAN_CORE_CLUSTER_TIMING_H_

#include <vector>

#include "core/cluster/cluster.h"
#include "core/cluster/kernel_time.h"
#include "core/cluster/parts.h"
#include "core/graph/placement.h"

namespace meshplan {

// When traffic overlaps with computation, this share of the shorter of the two still shows.
inline constexpr double kOverlapLoss = 0.36;

// Whose kernels run. The default is eager PyTorch's.
struct Kernels {
  enum class Attention { kPyTorch, kFlash, kFlash2023, kUnfused };

  Attention attention = Attention::kPyTorch;
  bool fused = false;
  bool deep_ep = false;
  bool overlap_micro_batches = false;

  bool operator==(const Kernels&) const = default;
};

// How long work takes on a cluster that is arranged as a mesh.
class Timing {
 public:
  // The mesh is that of one pipeline stage, and so may have fewer devices than the cluster. With
  // `shares`, kernels are given as the ranks with the most rows run them.
  Timing(Cluster cluster, Mesh mesh, Kernels kernels = {}, RowShares shares = {});

  const Mesh& mesh() const { return mesh_; }
  const Cluster& cluster() const { return cluster_; }
  const Device& device() const { return cluster_.device; }
  const Kernels& kernels() const { return kernels_; }

  // That of one mesh of a pipeline, which knows the kind of its own nodes. This one's figures are
  // those of the cluster's slowest.
  Timing OfMesh(int index) const;

  // With each class of work taking so many times as long.
  Timing Slowed(const ByWork& scales) const;

  // On the device with the most rows, for all its runs and launches, and times its measured scale.
  KernelTime TimeOf(const Kernel& kernel) const { return TimeOn(replicas_.front(), kernel); }
  double Seconds(const Kernel& kernel) const { return TimeOf(kernel).seconds; }

  // Of kernels that only read and write these bytes, without their launches.
  double MemorySeconds(double bytes) const { return MemorySecondsOn(device(), bytes); }

  // A collective among the devices that differ along `axes`. `bytes` is the larger of its input and
  // its output. It pays the latency of each hop times `latency_share`, which is below 1 for a part
  // of a message.
  double Seconds(CollectiveKind kind, const Axes& axes, double bytes,
                 double latency_share = 1) const;

  // To send these bytes from each device of a mesh to its peer in another stage's.
  double SendSeconds(double bytes) const;

  // To copy so many buffers, of these bytes in all, to the host and back. Without a link to the
  // host, they are copied inside the device's memory.
  double OffloadSeconds(double buffers, double bytes) const;

  // For one such copy, in either direction.
  double HostCopySeconds(double bytes) const { return OffloadSeconds(1, bytes) / 2; }

  // For the host to read and write these bytes, while it does so for each of the node's devices.
  double HostMemorySeconds(double bytes) const;

  double KernelSeconds(const Work& work) const;  // On the device that takes longest.
  // What shows beside the kernels: of its collectives, of its copies with the host, and of both.
  double CollectiveSeconds(const Work& work) const { return ShownSeconds(work, Communicates); }
  double HostCopySeconds(const Work& work) const { return ShownSeconds(work, ReachesHost); }
  double TransferSeconds(const Work& work) const {
    return CollectiveSeconds(work) + HostCopySeconds(work);
  }
  double Seconds(const Work& work) const { return KernelSeconds(work) + TransferSeconds(work); }

  // The part of FSDP2's traffic that shows, when the device is busy for so long meanwhile.
  double ExposedSeconds(double traffic_seconds, double busy_seconds) const;

 private:
  // A kind of device, and how much of each kernel it runs.
  struct Replica {
    Device device;
    const EfficiencyTable* table = nullptr;
    double share = 1;
  };

  // Those of the meshes from `first` to before `end`, with the most rows first.
  std::vector<Replica> ReplicasOf(int first, int end) const;

  double Seconds(const Transfer& transfer) const;
  double DeepEpSeconds(const Transfer& transfer) const;
  // Of the transfers that share one stream.
  double ShownSeconds(const Work& work, bool (*is_on_stream)(CollectiveKind)) const;

  KernelTime TimeOn(const Replica& replica, const Kernel& traced) const;
  double MemorySecondsOn(const Device& device, double bytes) const;

  // The family that runs in the place of a traced attention kernel.
  Kernel::Family AttentionFamily(const Kernel& kernel, const Device& device) const;

  // By the formula for rings and direct sends alone. `local` of the devices share a node.
  double LinkSeconds(CollectiveKind kind, double devices, double local, double bytes,
                     double latency_share) const;

  Cluster cluster_;
  Mesh mesh_;
  Kernels kernels_;
  RowShares shares_;
  const EfficiencyTable* table_;   // The device's, or null.
  std::vector<Replica> replicas_;  // With equal rows, only the cluster's slowest.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_TIMING_H_
