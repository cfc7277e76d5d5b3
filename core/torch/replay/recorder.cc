#include "core/torch/replay/recorder.h"

#include <ATen/core/ivalue.h>

#include <algorithm>

namespace meshplan {
namespace {

// Of the things that began at these sequence numbers, the one that recorded a function.
std::optional<int> OwnerOf(uint64_t function, const std::vector<std::pair<uint64_t, int>>& starts) {
  const auto next =
      std::ranges::upper_bound(starts, function, {}, &std::pair<uint64_t, int>::first);
  return next == starts.begin() ? std::nullopt : std::optional(next[-1].second);
}

}  // namespace

void Recorder::StartMicroBatch(int first_segment) {
  device_.memory().TakePeak();
  base_ = device_.memory().live();
  span_ = {.segment = first_segment};
  segment_starts_.clear();
  node_starts_.clear();
}

void Recorder::EndSpan(const PassEvent& event) {
  span_.peak = device_.memory().TakePeak() - base_;
  span_.end = device_.memory().live() - base_;
  span_.event = event;
  spans_.emplace_back(span_).blocks = device_.memory().TakeEvents();
}

std::vector<PassSpan> Recorder::TakeSpans() {
  EndSpan();
  span_ = {};
  return std::exchange(spans_, {});
}

SegmentReplay& Recorder::segment() {
  return span_.segment >= 0 ? replay().segments[*span_.segment] : replay().prologue;
}

void Recorder::StartForward(int index) {
  FinishNode();
  if (by_node_ && !hooks_) Watch();
  EndSpan();
  span_.segment = index;
  segment_starts_.emplace_back(NextSequenceNumber(), index);
  device_.set_work(&segment().forward);
}

void Recorder::Ignore(const at::Tensor& tensor) {
  if (by_node_) first_storage_ = std::max(first_storage_, storages_.Of(tensor) + 1);
}

void Recorder::Watch() {
  hooks_.emplace([this](const at::Tensor& tensor) {
    Recording::Node& node = recording_.nodes[*node_];
    Note(tensor, node.saved);
    node.saving_kernels = segment().forward.kernels.size() - first_kernel_;
    return SavedTensorHooks::Keep(tensor);
  });
  device_.set_interceptor([this](FakeDevice::Stack& stack, absl::FunctionRef<void()> run) {
    run();
    for (const c10::IValue& result : stack) {
      if (result.isTensor()) Note(result.toTensor(), recording_.nodes[*node_].results);
    }
  });
  device_.set_write_watcher([this](const at::Tensor& tensor) {
    std::vector<StorageId> written;
    Note(tensor, written);
    const std::vector<StorageId>& results = recording_.nodes[*node_].results;
    changes_results_ |= std::ranges::find_first_of(results, written) != results.end();
  });
}

void Recorder::Unwatch() {
  hooks_.reset();
  device_.set_interceptor(nullptr);
  device_.set_write_watcher(nullptr);
}

void Recorder::Note(const at::Tensor& tensor, std::vector<StorageId>& list) {
  if (!tensor.defined() || !tensor.has_storage()) return;
  const StorageId storage = storages_.Of(tensor);
  if (storage >= first_storage_ && std::ranges::count(list, storage) == 0) list.push_back(storage);
}

void Recorder::BeforeNode(NodeId origin) {
  if (!hooks_ || node_ == origin) return;
  FinishNode();
  node_ = origin;
  node_starts_.emplace_back(NextSequenceNumber(), origin);
  recording_.nodes.resize(origin + 1);
  EndSpan();
  span_.node = origin;
  first_kernel_ = segment().forward.kernels.size();
  first_transfer_ = segment().forward.transfers.size();
}

void Recorder::Use(const at::Tensor& tensor) {
  if (node_) Note(tensor, recording_.nodes[*node_].used);
}

void Recorder::FinishNode() {
  if (!node_) return;
  EndSpan();
  span_.node.reset();
  Recording::Node& node = recording_.nodes[*std::exchange(node_, std::nullopt)];
  const auto& [kernels, transfers, waits] = segment().forward;
  node.forward = {{kernels.begin() + first_kernel_, kernels.end()},
                  {transfers.begin() + first_transfer_, transfers.end()}};
  for (Transfer& each : node.forward.transfers) each.after_kernels -= first_kernel_;
  if (std::exchange(changes_results_, false)) node.results.clear();
}

void Recorder::FinishForward() {
  FinishNode();
  Unwatch();
  device_.set_work(nullptr);
}

void Recorder::BeforeFunction(std::optional<uint64_t> function) {
  // Storing a gradient is work of the node that computed it, in a span of its own.
  if (!function) return EndSpan();
  const int index = OwnerOf(*function, segment_starts_).value_or(PassSpan::kPrologue);
  const std::optional<NodeId> node = OwnerOf(*function, node_starts_);
  if (index != span_.segment || node != span_.node) EndSpan();
  span_ = {.segment = index, .node = node};
  device_.set_work(&segment().backward);
}

void Recorder::StartWeights(int index) {
  EndSpan();
  span_ = {.segment = index};
  device_.set_work(&segment().weights);
}

}  // namespace meshplan
