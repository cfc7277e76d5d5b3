// Measurements of single operator calls on a real device, and the lookup by which they correct a
// simulation. Times are in seconds.

#ifndef MESHPLAN_CORE_RUNNER_MEASUREMENT_H_
#define MESHPLAN_CORE_RUNNER_MEASUREMENT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/types/span.h"
#include "core/graph/graph.h"

namespace meshplan {

// A call is a graph of one node, with an input for each operand. It has none of the model's names,
// so equal nodes give equal calls. `node` has bound arguments, and `operands` are in its order.
Graph CallOf(Node node, absl::Span<const Input> operands);

// The forward or the backward of a call on a real device.
struct PassMeasurement {
  double seconds = 0;
  // What it allocated and left: outputs and saved tensors in forward, gradients in backward.
  int64_t made_bytes = 0;
  int64_t workspace_bytes = 0;  // By how much its peak was above that.
};

struct Measurement {
  Graph call;
  PassMeasurement forward, backward;
  std::vector<ValueId> saved;  // The operands and outputs whose storages it saved for backward.
  int64_t internal_bytes = 0;  // What else it saved.
};

// The measurements of one device, each with how far the simulation is from it.
class Calibration {
 public:
  struct Entry {
    Measurement measurement;
    double forward_scale = 1, backward_scale = 1;  // Measured over estimated time.
    int64_t unseen_bytes = 0;  // Saved on the real device, and not on the fake one.
  };

  // A measurement is similar to a call only if no operand is more than this many times as large or
  // as small. Farther off, other costs dominate.
  static constexpr double kMaxSizeRatio = 16;

  Calibration() = default;
  Calibration(Calibration&&) = default;
  Calibration& operator=(Calibration&&) = default;

  void Add(Entry entry);

  // The entry of this very call, or null.
  const Entry* Find(const Graph& call) const;

  // Of the similar entries with the call's operator, dtypes and ranks, that with the closest
  // shapes, or null.
  const Entry* FindSimilar(const Graph& call) const;

 private:
  absl::node_hash_map<std::string, Entry> entries_;
  absl::flat_hash_map<std::string, std::vector<const Entry*>> families_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RUNNER_MEASUREMENT_H_
