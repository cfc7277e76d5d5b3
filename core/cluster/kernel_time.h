// How long one kernel keeps a device busy, in seconds.
//
// The roofline gives a time for its arithmetic and one for its memory traffic, each at the best
// rate that the device sustains. An efficiency table says by how much a kernel of its family and
// shape exceeded the one that bounds it, on a measured GPU. Another GPU has its own roofline, and
// shares the same excess among its multiprocessors. For a family that no table has, there is an
// assumption. The host's time is no part of this.
#ifndef MESHPLAN_CORE_CLUSTER_KERNEL_TIME_H_
#define MESHPLAN_CORE_CLUSTER_KERNEL_TIME_H_

#include "core/cluster/cluster.h"
#include "core/runner/work.h"

namespace meshplan {

struct EfficiencyTable;

struct KernelTime {
  double seconds = 0;
  // Kernels of this family and about this shape were measured on a GPU of the same design.
  bool is_covered = false;
};

// Without the kernel's launches and its `extra_bytes`. `table` is the device's own, or null.
KernelTime TimeKernel(const Kernel& kernel, const Device& device, const EfficiencyTable* table);

// The data sheet's rate for this kernel's arithmetic.
double PeakFlopPerSecond(const Kernel& kernel, const Device& device);

// To read and write these bytes in order.
double StreamSeconds(double bytes, const Device& device);

// What a kernel of a model's forward or backward becomes with this share of the batch.
Kernel OnShare(Kernel kernel, double share);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_KERNEL_TIME_H_
