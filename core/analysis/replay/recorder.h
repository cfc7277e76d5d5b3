#ifndef MESHPLAN_CORE_ANALYSIS_REPLAY_RECORDER_H_
#define MESHPLAN_CORE_ANALYSIS_REPLAY_RECORDER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "core/analysis/autograd.h"
#include "core/analysis/fake_device.h"
#include "core/analysis/storage_numbers.h"
#include "core/graph/runner.h"

namespace meshplan {

// Follows a replay, and gives the device's work and peaks to the part of the step that is running.
class Recorder {
 public:
  // Without `by_node`, it fills in only the recording's replay. It refers to `device`.
  Recorder(FakeDevice& device, size_t segments, bool by_node);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() { Unwatch(); }

  Replay& replay() { return recording_.replay; }

  void StartPrologue();
  void StartForward(size_t segment);
  // Of a segment's nodes, by origin. Only those of a program without regions are recorded.
  void BeforeNode(NodeId origin);
  bool is_in_node() const { return node_.has_value(); }
  void Use(const at::Tensor& tensor);
  void FinishForward();
  void BeforeFunction(std::optional<uint64_t> function);  // For `RunBackward`.
  void StartUpdate();

  // The segment whose forward or backward is running.
  SegmentReplay& segment() { return *segment_; }

  // A storage that the segments do not make.
  void Ignore(const at::Tensor& tensor);

  // The optimizer's state was live all along, but only the end shows which parameters have any.
  Recording Finish(int64_t state_bytes) &&;

 private:
  void Watch();
  void Unwatch();
  void Switch(MemoryByKind* peak, int64_t* node_peak);
  void FinishNode();
  void Note(const at::Tensor& tensor, std::vector<StorageId>& list);

  FakeDevice& device_;
  const bool by_node_;
  Recording recording_;
  SegmentReplay* segment_ = nullptr;
  MemoryByKind* peak_ = nullptr;
  int64_t* node_peak_ = nullptr;

  // The sequence numbers at which each segment and each node began.
  std::vector<uint64_t> segment_starts_;
  std::vector<std::pair<uint64_t, NodeId>> node_starts_;

  StorageNumbers storages_{recording_.storage_bytes};
  StorageId first_storage_ = 0;  // That the segments make.
  std::optional<NodeId> node_;
  size_t first_kernel_ = 0, first_transfer_ = 0;  // Of that node, in its segment's work.
  bool changes_results_ = false;
  std::optional<SavedTensorHooks> hooks_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_REPLAY_RECORDER_H_
