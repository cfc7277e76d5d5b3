#ifndef MESHPLAN_CORE_ANALYSIS_REPLAY_FORWARD_H_
#define MESHPLAN_CORE_ANALYSIS_REPLAY_FORWARD_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/analysis/interpreter.h"
#include "core/analysis/replay/checkpoint.h"
#include "core/analysis/replay/fsdp.h"
#include "core/analysis/replay/offload.h"
#include "core/analysis/replay/recorder.h"
#include "core/analysis/simulator.h"
#include "core/graph/program.h"

namespace meshplan {

using NamedTensors = absl::flat_hash_map<std::string_view, at::Tensor>;

// Runs a program's segments and regions: in forward, and again when backward asks for it. So it
// must last until backward has ended. It refers to its arguments, and its methods throw.
class ForwardPass {
 public:
  ForwardPass(const Program& program, NamedTensors parameters, FakeDevice& device,
              Simulator& simulator, Fsdp& fsdp, Recorder& recorder);

  // From the program's inputs to its loss.
  at::Tensor Run(NamedTensors values);

 private:
  using Tensors = std::vector<at::Tensor>;

  // What a run of segments is a part of.
  struct Context {
    bool again = false;  // A recomputation.
    std::shared_ptr<KeptResults> kept;
  };

  // `regions` starts with the first one that can lie in the range.
  void RunRange(int begin, int end, absl::Span<const Region> regions, const Context& context,
                NamedTensors& values);
  void RunRegion(absl::Span<const Region> regions, Context context, NamedTensors& values);
  Tensors RunSegment(const Segment& segment, const Context& context, const NamedTensors& values);
  Tensors RunGraph(const Segment& segment, const Context& context, const Tensors& inputs);

  // Stores what the segments up to before `end` made, and drops what no later one reads.
  void Advance(absl::Span<const std::string> inputs, absl::Span<const std::string> outputs,
               const Tensors& results, int end, NamedTensors& values) const;
  bool IsReadFrom(std::string_view name, int segment) const;
  Tensors LookUp(absl::Span<const std::string> names, const NamedTensors& values) const;

  // The values that cross a region's borders.
  struct Borders {
    std::vector<std::string> inputs, outputs;
    absl::flat_hash_set<std::string_view> written;
  };
  Borders BordersOf(const Region& region) const;

  const Program& program_;
  const NamedTensors parameters_;
  FakeDevice& device_;
  Simulator& simulator_;
  Fsdp& fsdp_;
  Recorder& recorder_;
  std::vector<Interpreter> interpreters_;  // By graph.
  std::vector<std::vector<int>> written_;  // By graph: the indices of the inputs that it writes.
  std::vector<Borders> borders_;           // By region.
  absl::flat_hash_map<std::string_view, int> last_reader_;
  Storages resident_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_REPLAY_FORWARD_H_
